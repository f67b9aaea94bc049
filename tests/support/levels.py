"""Random quantised matrices in every form, for the kernels' tests."""

import torch

from vllm_hijack.ops.quantised import Form, Levels, Scaling, pack, stack

_TABLES = [tuple(range(0, 32, 2)), tuple(range(255, 0, -16))]
FORMS = [
    *(Form(bits, zero) for bits in (2, 3, 4, 5, 6, 8) for zero in (0, 2 ** (bits - 1))),
    *(Form(4, table[5], table) for table in _TABLES),
    Form(8, fp8=True),
]


def random_part(chance, rows, inputs):
    """`chance` is a `random.Random`. Gives the levels, and their weights by the formula."""
    form = chance.choice(FORMS + FORMS[4:6] * 2)._replace(span=chance.choice([1, 1, 3]))
    size = chance.choice([8, 16, 32, 32, 48, 128, inputs])
    groups = (torch.randperm if chance.random() < 0.25 else torch.arange)(inputs) // size
    count, spans = int(groups.max()) + 1, groups // form.span
    codes = torch.randint(2**form.bits, (rows, inputs), dtype=torch.uint8)
    if chance.random() < 0.2:  # the largest sums, which could saturate
        codes.fill_(chance.choice([0, 2**form.bits - 1]))
    if form.fp8:
        codes[codes & 127 == 127] = 1
    levels = torch.tensor(form.table)[codes.long()] if form.table else codes
    levels = (codes.view(torch.float8_e4m3fn) if form.fp8 else levels).double() - form.zero

    def coarse():
        dtype = chance.choice([torch.float32, torch.bfloat16, torch.float16])
        return (torch.randn(rows, int(spans.max()) + 1) / 2**form.bits).to(dtype)

    def fine():
        return torch.randint(-3, 4, (rows, count), dtype=torch.int8)

    steps = fine() if form.span > 1 or chance.random() < 0.2 else None
    minima, zeros = (
        make() if chance.random() < 0.4 and not form.fp8 else None for make in (coarse, fine)
    )
    scales = coarse()
    weights = levels * scales[:, spans] * (1 if steps is None else steps[:, groups])
    if minima is not None or zeros is not None:
        least = (scales if minima is None else minima).double()[:, spans]
        weights -= least * (1 if zeros is None else zeros[:, groups])
    return Levels(form, codes, Scaling(scales, steps, minima, zeros), groups), weights


def packed(levels, device="cpu"):
    def read(rows):
        return levels._replace(
            codes=levels.codes[rows], scaling=levels.scaling.map(lambda s: s[rows])
        )

    return pack(read, *levels.codes.shape, torch.device(device))


def random_matrix(chance, inputs, device="cpu"):
    """One to three parts, and all of their weights in float64."""
    sizes = [chance.choice([1, 17, 32, 64, 70]) for _ in range(chance.choice([1, 1, 2, 3]))]
    parts = [random_part(chance, rows, inputs) for rows in sizes]
    parts += parts[-1:] * (chance.random() < 0.3)  # alike, and so to be joined
    return stack(packed(own, device) for own, _ in parts), torch.cat([own for _, own in parts])
