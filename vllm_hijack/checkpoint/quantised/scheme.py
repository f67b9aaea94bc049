"""How a checkpoint is quantised, or is to be as it loads. What is not known is refused by name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm_hijack.checkpoint import beside
from vllm_hijack.core.errors import UnsupportedError, shorten
from vllm_hijack.core.facts import facts_of
from vllm_hijack.core.log import logger

STORED = ("gptq", "awq", "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4", "gguf")
#: All but the first two are upstream's names.
AT_LOAD = (
    "int4", "int8", "int8_per_channel_weight_only",
    "fp8", "fp8_per_tensor", "fp8_per_channel", "fp8_per_block", "mxfp4",
)  # fmt: skip
# These name one of vLLM's kernels as well as a format.
_ALIASES = {"gptq_marlin": "gptq", "awq_marlin": "awq", "compressed_tensors": "compressed-tensors"}
_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}
_KEYS = ("quantization_config", "compression_config")
_COMPRESSED = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision",
    "mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
#: By method and key, the values that can be read. A key may also be absent.
_TAKEN: dict[str, dict[str, tuple[Any, ...]]] = {
    "gptq": {
        "bits": (2, 4, 8),
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "is_marlin_format": (False,),
        "pack_dtype": ("int32",),
        "adapter": (),
        "rotation": (),
    },
    "awq": {"bits": (4,), "w_bit": (4,), "version": ("gemm",), "format": ("gemm",)},
    "fp8": {"fmt": ("e4m3",)},
    "compressed-tensors": {"format": _COMPRESSED, "transform_config": ({},)},
}


@dataclass(frozen=True)
class Scheme:
    """Only what the tensors' names, dtypes and shapes leave open."""

    method: str
    at_load: bool = False
    #: The sizes that a group of inputs may have, and those of a block of rows.
    groups: tuple[int, ...] = ()
    blocks: tuple[int, ...] = ()
    #: GPTQ's first format stores each zero point less one.
    zeros_less_one: bool = False
    #: Inputs are out of order, so a layer must say which group each is in.
    needs_order: bool = False


def settle(model: Any) -> None:
    """Move a ModelConfig's quantisation into its facts. To vLLM the model is then a plain one."""
    configs = model.hf_config, model.hf_text_config
    found = [vars(config).pop(key, None) for config in configs for key in _KEYS]
    stored, asked = next(filter(None, found), None), _method(model.quantization)
    if stored is None and asked in _FILES:
        stored = beside.optional(model, _FILES[asked])
    if stored or asked:
        scheme = facts_of(model).scheme = _scheme(stored or None, asked, model.model)
        model.quantization = None
        when = "is quantised as it loads" if scheme.at_load else "stays quantised in memory"
        logger.info("%s %s, as %s", model.model, when, scheme.method)


def _method(name: object) -> str:
    own = str(name or "").strip().lower()
    return _ALIASES.get(own, own)


def _scheme(stored: Any, asked: str, model: str) -> Scheme:
    if stored is None:
        if asked == "gguf" or asked in AT_LOAD:
            return Scheme(asked, at_load=asked != "gguf")
        raise UnsupportedError(
            f"{model} is not quantised, and quantization={shorten(asked)} can't be done as it "
            f"loads. Choose one of {', '.join(AT_LOAD)}, or a checkpoint that is quantised."
        )
    if not isinstance(stored, dict):
        raise UnsupportedError(f"The quantization_config of {model} must be a JSON object.")
    method = _method(stored.get("quant_method", asked))
    if method not in STORED[:-1]:
        raise UnsupportedError(
            f"{model} is quantised by quant_method={shorten(method)}, which the portable runtime "
            f"can't read. Use a checkpoint in one of {', '.join(STORED)}."
        )
    if asked and asked != method:
        raise UnsupportedError(
            f"{model} is quantised as {method}, so quantization={shorten(asked)} can't apply. "
            "Leave that argument out."
        )
    try:
        return _read(method, stored, model)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        if isinstance(error, UnsupportedError):
            raise
        raise UnsupportedError(
            f"The quantization_config of {model} is not as {method} writes it ({error}). Download "
            "config.json again."
        ) from None


def _read(method: str, stored: dict[str, Any], model: str) -> Scheme:
    def check(
        settings: dict[str, Any], taken: dict[str, tuple[Any, ...]], within: str = ""
    ) -> None:
        for key, values in taken.items():
            value = settings.get(key)
            if value is not None and (value.lower() if type(value) is str else value) not in values:
                raise UnsupportedError(
                    f"{model} is quantised as {method} with {within}{key}={shorten(value)}, which "
                    "the portable runtime can't read. Use a checkpoint "
                    + (f"with {' or '.join(map(str, values))}." if any(values) else "without it.")
                )

    check(stored, _TAKEN.get(method, {}))
    check(stored.get("sparsity_config") or {}, {"format": ("dense",)}, "sparsity_config.")
    parts = [stored, *(stored.get("dynamic") or {}).values()]
    for group in (stored.get("config_groups") or {}).values():
        check(group, {"format": _COMPRESSED})
        parts.append(group.get("weights") or {})
        check(parts[-1], {"num_bits": (2, 4, 8)}, "weights.")
    blocks = [part.get("weight_block_size") or part.get("block_structure") for part in parts]
    shapes = [own.split("x") if isinstance(own, str) else own for own in filter(None, blocks)]
    groups = [part.get("group_size") or part.get("q_group_size") or -1 for part in parts]
    formats = {str(stored.get(key)).lower() for key in ("checkpoint_format", "format")}
    return Scheme(
        method,
        groups=tuple(n for n in map(int, (*groups, *(own[1] for own in shapes))) if n > 0),
        blocks=tuple(n for n in (int(own[0]) for own in shapes) if n > 0),
        zeros_less_one=method == "gptq" and "gptq_v2" not in formats,
        needs_order=bool(stored.get("desc_act") and not stored.get("static_groups")),
    )
