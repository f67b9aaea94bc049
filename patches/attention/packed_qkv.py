"""The optimised qkv split."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, patch

# Every class whose forward is Llama's, and what it calls its output projection.
_CLASSES = {
    "arctic.ArcticAttention": "o_proj",
    "deepseek.DeepseekAttention": "o_proj",
    "exaone.ExaoneAttention": "out_proj",
    "gemma.GemmaAttention": "o_proj",
    "gemma2.Gemma2Attention": "o_proj",
    "granite.GraniteAttention": "o_proj",
    "llama.LlamaAttention": "o_proj",
    "mixtral.MixtralAttention": "o_proj",
    "mixtral_quant.MixtralAttention": "o_proj",
    "nemotron.NemotronAttention": "o_proj",
    "orion.OrionAttention": "o_proj",
    "phimoe.PhiMoEAttention": "o_proj",
    "qwen2.Qwen2Attention": "o_proj",
    "qwen2_moe.Qwen2MoeAttention": "o_proj",
    "solar.SolarAttention": "o_proj",
    "stablelm.StablelmAttention": "o_proj",
    "starcoder2.Starcoder2Attention": "o_proj",
    "xverse.XverseAttention": "o_proj",
}


@patch(
    "attention.packed_qkv",
    [f"vllm.model_executor.models.{name}.forward" for name in _CLASSES],
    how="replace",
    expect=("8dab060e162d", "774ca35583b8"),
    needs=Capability.PACKED_QK_ROTARY,
)
def packed_qkv(original: Any) -> Any:
    """Split the projection into `[qk, v]` and rotate qk in one in-place call.

    Stock PyTorch code rotates query and key apart, and copies each of them four times. Rotary
    kinds that are no plain table lookup, such as LongRoPE and M-RoPE, keep the stock forward.
    """
    from vllm_hijack.runtime.packed_qkv import packed_forward

    name = f"{original.__module__.rpartition('.')[2]}.{original.__qualname__.partition('.')[0]}"
    return packed_forward(original, _CLASSES[name])
