"""The native CPU kernels. Where they can't run, the plan leaves these patches out and says why."""

from __future__ import annotations

from functools import partial
from typing import Any

from vllm_hijack import Capability, patch

_LAYERS, _MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
_NEEDS = (Capability.PORTABLE_RUNTIME, Capability.CPU_KERNELS)
_kernel = partial(patch, how="replace", needs=_NEEDS)
# Every class whose forward is Llama's.
_MLPS = (
    "baichuan.BaiChuan", "commandr.Cohere", "deepseek.Deepseek", "deepseek_v2.DeepseekV2",
    "gemma.Gemma", "gemma2.Gemma2", "granite.Granite", "llama.Llama", "minicpm.MiniCPM",
    "olmo.Olmo", "orion.Orion", "qwen2.Qwen2", "qwen2_moe.Qwen2Moe", "solar.Solar",
    "stablelm.Stablelm",
)  # fmt: skip
_DECODERS = ("gemma.Gemma", "gemma2.Gemma2", "llama.Llama", "qwen2.Qwen2", "solar.Solar")
_LINEAR = "(self, layer, x, bias)"


@patch(
    "executor.cpu_linear",
    f"{_LAYERS}.linear.UnquantizedLinearMethod.apply",
    how="decorate",
    expect=_LINEAR,
    needs=_NEEDS,
)
def cpu_linear(original: Any) -> Any:
    """Multiply weights where they lie, with float32 sums. Logits stay in float32."""
    from vllm_hijack.runtime.cpu import layers

    return layers.linear(original)


@cpu_linear.also(
    f"{_LAYERS}.vocab_parallel_embedding.UnquantizedEmbeddingMethod.apply", expect=_LINEAR
)
def cpu_head(original: Any) -> Any:
    from vllm_hijack.runtime.cpu import layers

    return layers.linear(original, widened=True)


@_kernel(
    "executor.cpu_norm",
    f"{_LAYERS}.layernorm.RMSNorm.forward_native",
    expect=("d338399f2bd6", "97fe37646780", "9e2848e0d690"),
    requires="executor.native_ops",
)
def cpu_norm(original: Any) -> Any:
    """Add the residual and take the RMS norm in one kernel."""
    from vllm_hijack.runtime.cpu import layers

    return layers.rms_norm(original)


@cpu_norm.also(f"{_LAYERS}.layernorm.GemmaRMSNorm.forward_static", expect="24d9bfd57e44")
def cpu_gemma_norm(original: Any) -> Any:
    from vllm_hijack.runtime.cpu import layers

    return layers.gemma_norm(original)


@_kernel(
    "executor.cpu_gate",
    [f"{_LAYERS}.activation.{name}.forward_native" for name in ("SiluAndMul", "GeluAndMul")],
    expect=("01d61a251c85", "d52eb75c0ba3"),
    requires="executor.native_ops",
)
def cpu_gate(original: Any) -> Any:
    """Take a gated activation in one kernel."""
    from vllm_hijack.runtime.cpu import layers

    return layers.gate(original)


@_kernel(
    "executor.cpu_rotary",
    f"{_LAYERS}.rotary_embedding.RotaryEmbedding.forward_native",
    expect=("1148fcde7286", "8f37c05d98e0"),
    requires="executor.native_ops",
)
def cpu_rotary(original: Any) -> Any:
    """Rotate query and key in place, for the classes that `attention.packed_qkv` leaves."""
    from vllm_hijack.runtime.cpu import layers

    return layers.rotary(original)


@_kernel(
    "executor.cpu_mlp",
    [f"{_MODELS}.{name}MLP.forward" for name in _MLPS],
    expect=("5108b23d1ac7", "9ec3bb35502b"),
    requires=("executor.cpu_linear", "executor.cpu_gate"),
)
def cpu_mlp(original: Any) -> Any:
    """Run a gated MLP in one call, with float32 between its parts."""
    from vllm_hijack.runtime.cpu import fusion

    return fusion.mlp_forward(original)


@_kernel(
    "executor.cpu_layer",
    [f"{_MODELS}.{name}DecoderLayer.forward" for name in _DECODERS],
    expect=("53431385ae33", "6c7521056c4f", "160efbe24d4e", "1969a0ecd816", "0b2cf88dd230"),
    requires=(
        "attention.cpu_backend",
        "executor.cpu_linear",
        "executor.cpu_norm",
        "executor.cpu_gate",
    ),
)
def cpu_layer(original: Any) -> Any:
    """Run a whole decoder layer in one call. In decode, Python would take longer than the kernels.

    The native classes' layers follow this patch too. A layer with adapters, hooks, tensor
    parallelism or a part that someone else has patched runs part by part.
    """
    from vllm_hijack.runtime.cpu import fusion

    return fusion.layer_forward(original)


@_kernel(
    "executor.cpu_stack",
    [f"{_MODELS}.{name}Model.forward" for name in ("llama.Llama", "qwen2.Qwen2")],
    expect=(
        "8d806742aeab",
        "edc34c5320d7",
        "12d7487bcdfa",
        "4292066ec9ce",
        "4a166ad1fe24",
        "05eeefef4955",
    ),
    requires=("executor.cpu_layer", "executor.cpu_mlp", "attention.packed_qkv"),
)
def cpu_stack(original: Any) -> Any:
    """Run all of a model's fused layers in one call, with no Python between them."""
    from vllm_hijack.runtime.cpu import fusion

    return fusion.model_forward(original)


@_kernel(
    "executor.cpu_sampler",
    f"{_LAYERS}.sampler.Sampler.forward",
    expect=("d0450eea7503", "f16f603db65c"),
)
def cpu_sampler(original: Any) -> Any:
    """Sample in one kernel, with no sort and no table of probabilities.

    A step with beam search or speculation keeps vLLM's sampler, though without its sort.
    """
    from vllm_hijack.runtime.cpu import sampler

    return sampler.forward(original)


@cpu_sampler.also(f"{_LAYERS}.sampler._apply_top_k_top_p", expect="(logits, p, k)")
def cpu_top_k_top_p(original: Any) -> Any:
    from vllm_hijack.runtime.cpu import sampler

    return sampler.top_k_top_p(original)
