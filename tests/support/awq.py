"""Quantise a checkpoint's projections as AutoAWQ saves them."""

import torch

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
#: It packs eight 4-bit columns into an int32, in this order.
SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def quantised(packed):
    """For `native.variant`. Unless `packed`, each weight becomes the one that it stands for."""

    def change(tensors):
        result = dict(tensors)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            stored, result[name] = _quantise(tensors[name])
            if packed:
                result.update({name.replace("weight", key): x for key, x in stored.items()})
                del result[name]
        return result

    return change


def _quantise(weight):
    groups = weight.T.unflatten(0, (-1, AWQ["group_size"]))
    scales = (groups.abs().amax(1) / 7).half()
    levels = (groups / scales[:, None]).round()

    def pack(x):
        return (x.int().unflatten(1, (-1, 8)) << torch.tensor(SHIFTS).int()).sum(-1).int()

    stored = {"qweight": pack(levels.flatten(0, 1) + 8), "qzeros": pack(torch.full_like(scales, 8))}
    return {**stored, "scales": scales}, (levels * scales[:, None]).flatten(0, 1).T
