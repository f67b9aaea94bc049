"""Tensors as transformers 5 holds them in memory, under the names that older classes load.

`save_pretrained` converts them back by default. Trainers that save a state dict do not.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from vllm_hijack.models.weights import Weights

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_NUMBERED = ("w1", "w3", "w2")

# By model type: what each expert calls its gate, up and down projection.
_EXPERTS = {
    **dict.fromkeys(("minimax", "mixtral", "phimoe"), _NUMBERED),
    **dict.fromkeys(
        (
            "deepseek_v2", "deepseek_v3", "dots1", "ernie4_5_moe", "flex_olmo", "glm4_moe",
            "hunyuan_v1_moe", "jamba", "longcat_flash", "olmoe", "qwen2_moe", "qwen3_moe",
            "qwen3_next",
        ),
        _PROJECTIONS,
    ),
}  # fmt: skip

_SPARSE = {
    r"\.mlp\.(gate|router)\.weight$": ".block_sparse_moe.gate.weight",
    r"\.mlp\.experts\.": ".block_sparse_moe.experts.",
}
_GRANITE = {
    r"\.experts\.gate_up_proj$": ".input_linear.weight",
    r"\.experts\.down_proj$": ".output_linear.weight",
    r"\.router\.weight$": ".router.layer.weight",
}
_LLAVA = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.(?=vision_tower|multi_modal_projector|image_newline)": "",
    r"^vision_tower\.(?!vision_model\.)": "vision_tower.vision_model.",
}

# By model type: patterns in the newer names, and their replacements, in order.
_NAMES = {
    **dict.fromkeys(("minimax", "mixtral", "phimoe"), _SPARSE),
    **dict.fromkeys(("granitemoe", "granitemoehybrid", "granitemoeshared"), _GRANITE),
    **dict.fromkeys(
        ("llava", "llava_next", "llava_next_video", "llava_onevision", "paligemma"), _LLAVA
    ),
    "ernie4_5_moe": {r"\.gate\.moe_statics\.": ".moe_statics."},
    "gpt_neox": {r"^lm_head\.": "embed_out."},
    "qwen2_vl": {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."},
}

MODEL_TYPES = {*_EXPERTS, *_NAMES}


def in_older_layout(model_type: str, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Rename the tensors, and split stacked experts into views. Older ones pass unchanged."""
    for name, tensor in weights:
        for pattern, older in _NAMES.get(model_type, {}).items():
            name = re.sub(pattern, older, name)
        stacked = re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name)
        if not stacked or model_type not in _EXPERTS:
            yield name, tensor
            continue
        gate, up, down = _EXPERTS[model_type]
        parts = (gate, up) if stacked[2] == "gate_up" else (down,)
        for index, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts))):
                yield f"{stacked[1]}.{index}.{part}.weight", weight
