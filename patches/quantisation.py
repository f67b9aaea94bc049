"""Quantised weights on the portable runtime, which lacks the kernels of vLLM's own methods."""

from __future__ import annotations

from typing import Any

from vllm_hijack import Capability, around
from vllm_hijack.startup import stages
from vllm_hijack_patches.startup import within

_LAYERS = "vllm.model_executor.layers"
_METHODS = (
    "linear.UnquantizedLinearMethod",
    "vocab_parallel_embedding.UnquantizedEmbeddingMethod",
    "fused_moe.layer.UnquantizedFusedMoEMethod",
)
_NEEDS = (Capability.PORTABLE_RUNTIME, Capability.PACKED_WEIGHTS)


@around(
    "quantisation.weights",
    [f"{_LAYERS}.{method}.create_weights" for method in _METHODS],
    how="decorate",
    needs=_NEEDS,
    outside="config.later_arguments",
)
def weights(original: Any, *args: Any, **kwargs: Any) -> None:
    """Load GPTQ, AWQ, FP8, compressed-tensors and MXFP4, or quantise a model as it loads.

    The class is built as for plain weights. Each layer that the checkpoint has quantised then
    keeps them so, and runs on our kernels.
    """
    from vllm_hijack.models.quantised import loading

    loading.create_weights(original, *args, **kwargs)


@weights.also("vllm.engine.arg_utils.EngineArgs.add_cli_args")
def any_name(original: Any, parser: Any) -> Any:
    """vLLM's flag knows only its own methods. The engine refuses a name that is not ours."""
    for action in (parser := original(parser))._actions:
        if action.dest in ("quantization", "speculative_model_quantization"):
            action.choices = None
    return parser


within(weights, stages.choose_route, stages.check_engine, stages.build_model)


@around(
    "quantisation.gguf",
    "vllm.model_executor.model_loader.loader.get_model_loader",
    needs=_NEEDS,
    requires="quantisation.weights",
)
def gguf(original: Any, load_config: Any) -> Any:
    """Read a GGUF file. vLLM ignores its rope scaling, mistakes its end token, and needs a GPU."""
    if load_config.load_format != "gguf":
        return original(load_config)
    from vllm_hijack.models.quantised.gguf import Loader

    return Loader(load_config)


within(gguf, stages.read_config, stages.load_tokenizer)
