"""Read a config's values as they were meant, or refuse them by key.

This comes before the config's class is built. Classes check few values, and take any string for
true. A key's type is that of its default in the class, or else follows from its name.
"""

from __future__ import annotations

import inspect
import math
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Callable

import torch
from transformers import CONFIG_MAPPING, PretrainedConfig

from vllm_hijack.compat.dependencies import GET_5, is_at, named
from vllm_hijack.core.errors import UnsupportedError, shorten

Settings = dict[str, Any]

_COUNT = re.compile(
    r"(num|n)_\w+|\w+_(size|dim|rank|heads|layers|len|length|window|top_k|token_id|token_index)"
    r"|d_model|\w*max_position_embeddings|mrope_section"
)
_REAL = re.compile(
    r"\w+_(eps|epsilon|theta|base|freq|pct|softcapping|multiplier)|\w*(factor|scale)"
    r"|beta_(fast|slow)|clip_qkv"
)
_SWITCH = re.compile(r"(use|is|tie)_\w+|\w+_bias|truncate")
_FOR_TRAINING = re.compile(r"drop|init|loss")
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}

# Lists of keys, with spaces between.
_HIDDEN = "hidden_size n_embd d_model"
_HEADS = "num_attention_heads n_head n_heads"
_KV_HEADS = "num_key_value_heads num_kv_heads"
_EXPERTS = "num_local_experts num_experts n_routed_experts"
_BASES = "rope_theta rotary_emb_base rope_local_base_freq"
_EPSILONS = "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon"
#: What a number must be, in words and as a test, and the keys that this holds for.
_RANGES: tuple[tuple[str, Callable[[Any], bool], str], ...] = (
    (
        "a whole number above 0",
        lambda value: isinstance(value, int) and value > 0,
        f"{_HIDDEN} {_HEADS} {_KV_HEADS} head_dim num_hidden_layers n_layer n_layers vocab_size "
        "intermediate_size ffn_dim n_inner max_position_embeddings n_positions max_seq_len "
        "original_max_position_embeddings sliding_window",
    ),
    (
        "a whole number, and not negative",
        lambda value: isinstance(value, int) and value >= 0,
        f"{_EXPERTS} n_shared_experts num_experts_per_tok moe_intermediate_size kv_lora_rank "
        "q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim",
    ),
    (
        "a number above 0",
        lambda value: 0 < value < math.inf,
        f"{_BASES} factor query_pre_attn_scalar final_logit_softcapping logits_scaling "
        "attention_multiplier embedding_multiplier residual_multiplier routed_scaling_factor",
    ),
    (
        "a number, and not negative",
        lambda value: 0 <= value < math.inf,
        f"{_EPSILONS} attn_logit_softcapping",
    ),
    ("a number from 0 to 1", lambda value: 0 <= value <= 1, "partial_rotary_factor rotary_pct"),
)
#: Null means something for these, even where the class's default is a number.
_NULLABLE = (
    f"{_KV_HEADS} head_dim sliding_window n_routed_experts n_shared_experts q_lora_rank "
    "attn_logit_softcapping final_logit_softcapping original_max_position_embeddings"
)
_ROPE = ("rope_scaling", "rope_parameters")
#: The parts that hold the language model's settings. Others, such as a tower's, may be unused.
_CHECKED = (*_ROPE, "text_config", "attn_config", "full_attention", "sliding_attention")


def as_meant(saved: Settings, kind: type | None = None, source: str = "config.json") -> Settings:
    """A copy of `saved`, which is for a config of class `kind`, with each value in its own type."""
    return _Part(source, "", kind, checked=True).read(saved)


class _Part:
    """The config, or an object within it."""

    def __init__(self, source: str, path: str, kind: type | None, checked: bool) -> None:
        self.source, self.path, self.checked = source, path, checked
        self.declared: Mapping[str, inspect.Parameter] = (
            inspect.signature(kind).parameters if kind else {}
        )
        self.defaults = {key: own.default for key, own in self.declared.items()}
        self.defaults.update(getattr(kind, "defaults", {}))
        # A checkpoint's own code may give null or 0 a meaning.
        self.own_code = getattr(kind, "__module__", "").startswith("transformers_modules")
        self.of_rope = not set(_ROPE).isdisjoint(path.split("."))

    def read(self, saved: Settings) -> Settings:
        settings = {key: self._value(str(key), value) for key, value in saved.items()}
        if self.checked:
            self._check(settings)
        return settings

    def _value(self, key: str, value: Any) -> Any:
        default = self.defaults.get(key)
        if isinstance(value, dict):
            return self._inner(key, value)
        if key in _ROPE and not value:
            return None
        if key in _ROPE and not self.own_code:
            raise self._refusal(key, value, "an object or null")
        if key == "architectures" and value:
            names = [value] if isinstance(value, str) else value
            if not isinstance(names, (list, tuple)) or not all(isinstance(n, str) for n in names):
                raise self._refusal(key, value, "a list of class names")
            return [name.strip() for name in names]
        if key in ("torch_dtype", "dtype") and isinstance(value, str):
            return self._dtype(key, value)
        if isinstance(value, list):
            return [item if isinstance(item, dict) else self._value(key, item) for item in value]
        if key in _ACTIVATIONS and isinstance(value, str) and not self.own_code:
            return value.strip().lower()
        if isinstance(default, str):
            return value
        if isinstance(default, bool) or _SWITCH.fullmatch(key):
            meant = _TRUTH.get(value.strip().lower(), value) if isinstance(value, str) else value
            return self._no_text(key, meant, "true or false")
        if isinstance(default, (int, float)) or _COUNT.fullmatch(key) or _REAL.fullmatch(key):
            real = isinstance(default, float) or _REAL.fullmatch(key)
            return self._no_text(key, _number(value, whole=not real), "a number")
        return value

    def _inner(self, key: str, saved: Settings) -> Settings:
        # A quantisation config has its own reader, and other objects map names to anything.
        if key == "quantization_config" or not (key in _CHECKED or key.endswith("_config")):
            return saved
        name = saved.get("model_type")
        kind = CONFIG_MAPPING[name] if isinstance(name, str) and name in CONFIG_MAPPING else None
        part = _Part(self.source, f"{self.path}{key}.", kind, self.checked and key in _CHECKED)
        part.own_code = self.own_code
        return part.read(saved)

    def _dtype(self, key: str, value: str) -> str | None:
        name = value.strip().lower().removeprefix("torch.")
        name = _DTYPES.get(name, name)
        if isinstance(getattr(torch, name, None), torch.dtype):
            return name
        if name in ("auto", ""):
            return None
        if self.checked and (key == "torch_dtype" or hasattr(PretrainedConfig, "torch_dtype")):
            raise self._refusal(key, value, "a dtype, such as bfloat16")
        return value  # `dtype` is anyone's key, until transformers makes `torch_dtype` its alias

    def _no_text(self, key: str, value: Any, wanted: str) -> Any:
        """Refuse NaN, and text where the class has a number. A name alone is too little proof."""
        typed = isinstance(self.defaults.get(key), (int, float)) or key == "eos_token_id"
        takes_text = key in self.declared and "str" in str(self.declared[key].annotation)
        unfit = typed and not takes_text if isinstance(value, str) else value != value
        if unfit and self.checked and not (self.own_code or _FOR_TRAINING.search(key)):
            raise self._refusal(key, value, wanted)
        return value

    def _check(self, settings: Settings) -> None:
        for wanted, fits, keys in _RANGES:
            for key in filter(settings.__contains__, keys.split()):
                value = settings[key]
                if self._may_be(key, value, settings):
                    continue
                if type(value) not in (int, float) or not fits(value):
                    raise self._refusal(key, value, wanted)
        chosen, experts = settings.get("num_experts_per_tok"), _first(settings, _EXPERTS)
        most = settings[experts] if experts else 0
        if most > 1 and isinstance(chosen, int) and not 1 <= chosen <= most:
            wanted = f"from 1 to {experts}, which is {most}"
            raise self._refusal("num_experts_per_tok", chosen, wanted)

    def _may_be(self, key: str, value: Any, settings: Settings) -> bool:
        """Whether the value is outside this check, since it is unused or has another meaning."""
        default = self.defaults.get(key)
        if key == "sliding_window" and settings.get("use_sliding_window") is False:
            return True
        if value is None:
            return (
                self.own_code or key in _NULLABLE.split() or not isinstance(default, (int, float))
            )
        if isinstance(value, (list, dict)):  # a value for each layer
            return True
        if self.of_rope or key in f"{_BASES} {_EPSILONS}".split():
            return False  # vLLM reads these, whether or not the class knows them
        return key not in self.defaults or value == default or (self.own_code and value in (0, -1))

    def _refusal(self, key: str, value: Any, wanted: str) -> UnsupportedError:
        shown = "null" if value is None else shorten(value)
        return UnsupportedError(
            f"In {self.source}, {self.path}{key} is {shown}, but it must be {wanted}. Correct it."
        )


def _number(value: Any, whole: bool) -> Any:
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return value
    return int(value) if whole and isinstance(value, float) and value.is_integer() else value


def _first(settings: Settings, keys: str) -> str:
    return next((key for key in keys.split() if isinstance(settings.get(key), int)), "")


@contextmanager
def naming_transformers_5() -> Iterator[None]:
    """Say how to get it, where transformers 4 would advise an upgrade that vLLM's torch forbids."""
    try:
        yield
    except (KeyError, ValueError) as error:
        said = re.search(r"model type `(.*?)` but Transformers does not recognize", str(error))
        # A type within a multimodal config is looked up with no such message.
        last = traceback.extract_tb(error.__traceback__)[-1].filename
        inner = isinstance(error, KeyError) and last.endswith("configuration_auto.py")
        if not (said or inner) or is_at("transformers", ">=5"):
            raise
        unknown = shorten(said[1] if said else error.args[0])
        raise UnsupportedError(
            f"{named('transformers')} does not recognize this architecture, {unknown}. A later "
            f"release may, and the newest models need transformers 5. Run: {GET_5}"
        ) from None


@contextmanager
def naming_sizes(config: Any) -> Iterator[None]:
    """If a class asserts while it is built, name the sizes that don't divide, if there are any.

    They are not refused beforehand, since some classes have no need that they divide.
    """
    try:
        yield
    except AssertionError:
        settings = vars(config)
        for larger, smaller in ((_HEADS, _KV_HEADS), (_HIDDEN, _HEADS)):
            whole, part = _first(settings, larger), _first(settings, smaller)
            if whole and part and settings[part] and settings[whole] % settings[part]:
                raise UnsupportedError(
                    f"In config.json, {whole} ({settings[whole]}) must be a multiple of {part} "
                    f"({settings[part]}). Correct the one that is wrong."
                ) from None
        raise
