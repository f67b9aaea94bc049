"""The one reader of rope settings, in each of the formats that transformers and vLLM have had."""

from __future__ import annotations

import copy
import math
from typing import Any

from vllm_hijack import families
from vllm_hijack.compat.dependencies import GET_5
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.families.family import default

Settings = dict[str, Any]

_THETA, _SHARE = "rope_theta", "partial_rotary_factor"
_ORIGINAL = "original_max_position_embeddings"
_HIDDEN = "_rope_with_sections"
#: The kinds of scaling that don't depend on a sequence's length.
FIXED_KINDS = ("default", "linear", "llama3", "yarn")


def rope_kind(scaling: Any) -> Any:
    """transformers' name for this kind of `rope_scaling`, or None if it names no kind."""
    if set(scaling or ()) <= {_THETA, _SHARE, "mrope_section"}:
        return "default"
    kind = scaling.get("rope_type") or scaling.get("type")
    return "longrope" if kind == "su" else kind


def scaling_of(config: Any) -> Settings:
    return getattr(config, "rope_scaling", None) or {}


def share_of(config: Any) -> float:
    """How much of each head is turned."""
    return getattr(config, _SHARE, 1)


def table_kind(config: Any) -> str | None:
    """The kind for which transformers computes a table, or None where vLLM's table is to stay."""
    known = families.by_type(config.model_type).rope_table and hasattr(config, _THETA)
    vllms = {"attn_factor", "extrapolation_factor"} & scaling_of(
        config
    ).keys()  # only it reads them
    return (rope_kind(scaling_of(config)) or "default") if known and not vllms else None


def original_context(config: Any) -> float:
    """The length past which the frequencies depend on how long a sequence is."""
    kind = table_kind(config)
    if kind == "longrope":
        return getattr(config, _ORIGINAL, config.max_position_embeddings)
    return config.max_position_embeddings if kind == "dynamic" else math.inf


def from_parameters(settings: Settings) -> None:
    """Add the older keys to a config.json that has transformers 5's `rope_parameters`."""
    new, old = settings.get("rope_parameters") or {}, settings.get("rope_scaling")
    if not isinstance(new, dict) or not isinstance(old or {}, dict) or not (new or old):
        return
    if any(isinstance(item, dict) for item in new.values()):
        new = _of_full_layers(settings, new)
    # Model cards tell users to add `rope_scaling` by hand, so it wins, as in transformers 5.
    scaling = dict(old or new)
    for key in (_THETA, _SHARE):
        if (found := scaling.pop(key, new.get(key))) is not None:
            settings[key] = found
    kind = rope_kind(scaling)
    if kind in ("default", "axial") and "mrope_section" not in scaling:
        settings["rope_scaling"] = None
    else:
        settings["rope_scaling"] = scaling if old else _older_scaling(settings, scaling, kind)


def _older_scaling(settings: Settings, scaling: Settings, kind: str | None) -> Settings:
    scaling.update(type=kind, rope_type=kind)  # remote code and vLLM's classes read either
    longest = settings.get("max_position_embeddings")
    if kind in ("llama3", "longrope", "yarn") and longest:
        original = settings.get(_ORIGINAL) or scaling.get(_ORIGINAL) or longest
        factor = scaling.get("factor") or longest / original
        scaling.update({_ORIGINAL: original, "factor": factor})
        if kind == "longrope":
            # transformers 4 looks for the context at the top, and then overrules the factor.
            settings[_ORIGINAL] = original
            if scaling.get("attention_factor") is None and factor != longest / original:
                growth = math.log(max(factor, 1)) / math.log(original)
                scaling["attention_factor"] = math.sqrt(1 + growth)
    return scaling


def _of_full_layers(settings: Settings, by_type: Settings) -> Settings:
    """The parameters of full attention, once those of the other layers have their older key."""
    used = settings.get("layer_types") or by_type
    full = by_type.get("full_attention") or by_type.get(next(iter(used))) or {}
    local_key = families.by_type(settings.get("model_type")).local_theta
    for name, own in by_type.items():
        fits = own == full
        if local_key and name == "sliding_attention" and own:
            fits = rope_kind(own) == "default" and (
                local_key != _THETA or own.get(_THETA) == full.get(_THETA)
            )
            if _THETA in own:
                settings[local_key] = own[_THETA]
        if name in used and not fits:
            raise needs_5(settings, f"rope_parameters of its own for {name} layers, {own}")
    return full


def needs_5(settings: Settings, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"This {settings.get('model_type')} config asks for {what}, which only the model code of "
        f"transformers 5 computes. Run: {GET_5}"
    )


def for_context_only(settings: Settings) -> Settings:
    """Of rope that the older keys can't express, what vLLM derives the longest sequence from."""
    new = settings.get("rope_parameters") or {}
    own = {**settings, "rope_parameters": new.get("full_attention", new), "rope_scaling": None}
    if rope_kind(own["rope_parameters"]) == "yarn":
        from_parameters(own)
    return {"rope_scaling": own["rope_scaling"]}


def normalise(config: Any, overrides: Settings) -> None:
    """Lay the engine's rope arguments over a built config, and complete it as vLLM needs."""
    config.update(copy.deepcopy(overrides))
    newer = getattr(config, "rope_parameters", None)
    if overrides and isinstance(newer, dict):  # transformers 5 and remote code read this one
        _override(newer.get("full_attention") or newer, overrides)
    if _THETA in overrides and (inner := families.by_type(config.model_type).theta_in):
        getattr(config, inner).rope_theta = overrides[_THETA]
    scaling = getattr(config, "rope_scaling", None)
    kind = isinstance(scaling, dict) and rope_kind(scaling)
    if kind == "default" and "mrope_section" in scaling_of(config):
        config.rope_scaling.update(type="mrope", rope_type="mrope")
    elif kind == "default":
        config.rope_scaling = None
    elif kind == "linear" and isinstance(factor := config.rope_scaling.get("factor"), int):
        config.rope_scaling["factor"] = float(factor)  # vLLM takes anything else for a list
    elif kind in ("yarn", "longrope") and hasattr(config, "max_position_embeddings"):
        original = config.rope_scaling.setdefault(_ORIGINAL, config.max_position_embeddings)
        if kind == "longrope" and "factor" not in config.rope_scaling:
            default(config, _ORIGINAL, original)  # transformers derives the factor from this one


def _override(parameters: Settings, overrides: Settings) -> None:
    if scaling := overrides.get("rope_scaling"):
        parameters.update(scaling, rope_type=rope_kind(scaling))
    if _THETA in overrides:
        parameters[_THETA] = overrides[_THETA]


def drop_sections(config: Any) -> None:
    """Hide the three axes of multimodal rope from vLLM, which would work them out as Qwen2-VL's."""
    for part in (getattr(config, "text_config", config), config):
        if "mrope_section" in (scaling := scaling_of(part)):
            vars(part)[_HIDDEN] = scaling
            kept = {key: own for key, own in scaling.items() if not key.startswith("mrope_")}
            part.rope_scaling = None if rope_kind(scaling) in ("default", "mrope") else kept


def restore_sections(config: Any) -> None:
    """Undo that for the model code of transformers 4, which knows no kind by the name mrope."""
    for part in (getattr(config, "text_config", config), config):
        if "mrope_section" in (scaling := vars(part).get(_HIDDEN) or scaling_of(part)):
            plain = dict.fromkeys(("type", "rope_type"), "default")
            part.rope_scaling = {**scaling, **plain} if rope_kind(scaling) == "mrope" else scaling


def for_transformers(config: Any, long: bool) -> tuple[Any, float | None]:
    """The config to compute a table from, and the scale to give it if not transformers' own."""
    kind, scaling, reach = table_kind(config), scaling_of(config), "long" if long else "short"
    config = copy.copy(config)
    if kind == "longrope":  # transformers 4.45 ignores the length, so state the factors for it
        factors = scaling[f"{reach}_factor"]
        config.rope_scaling = {**scaling, "short_factor": factors, "long_factor": factors}
    newer = {"rope_type": kind, _THETA: config.rope_theta, _SHARE: share_of(config)}
    config.rope_parameters = {**scaling_of(config), **newer}  # for transformers 5
    return config, scaling.get(f"{reach}_mscale")  # PhiMoE's


def yarn_ramp(config: Any, width: int) -> tuple[float, float]:
    """The pairs of a head between which YaRN goes over from the plain frequency to the scaled."""
    scaling = scaling_of(config)
    original = scaling.get(_ORIGINAL) or config.max_position_embeddings
    first, last = (
        width / 2 * math.log(original / (math.tau * turns), config.rope_theta)
        for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, width - 1)


def yarn_scale(scaling: Settings) -> float:
    """What YaRN multiplies its cosines and sines by."""
    if (stated := scaling.get("attention_factor")) is not None:
        return stated
    above, below = scaling.get("mscale"), scaling.get("mscale_all_dim")
    if above and below:
        return _magnitude(scaling, above) / _magnitude(scaling, below)
    return _magnitude(scaling)


def _magnitude(scaling: Settings, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(scaling["factor"], 1))


def state_yarn_factor(config: Any) -> None:
    """transformers 4.51 to 4.55 ignore YaRN's factor, and take the ratio of the two contexts."""
    scaling = scaling_of(config)
    yarn = isinstance(scaling, dict) and rope_kind(scaling) == "yarn"
    if yarn and scaling.get(_ORIGINAL) and scaling.get("factor"):
        config.max_position_embeddings = round(scaling[_ORIGINAL] * scaling["factor"])


def beyond_vllm(scaling: Any) -> str | None:
    """What `for_vllm` can't convert of this scaling, if anything."""
    if (kind := rope_kind(scaling)) not in FIXED_KINDS:
        return f"rope_scaling of type {kind!r}"
    return None if kind != "yarn" or scaling.get("truncate", True) else "YaRN with truncate=false"


def for_vllm(config: Any, scaling: Any, length: int) -> tuple[Settings | None, int]:
    """The scaling and the length for which vLLM's `get_rope` computes what transformers does."""
    kind = rope_kind(scaling)
    if kind == "linear":
        scaling = {"factor": float(scaling["factor"])}
        length = math.ceil(length / scaling["factor"])  # vLLM multiplies it by the factor
    elif kind == "yarn":
        scaling = _yarn(scaling, config.max_position_embeddings, length)
    # Some releases read one key, and some the other.
    return None if kind == "default" else {**scaling, "type": kind, "rope_type": kind}, length


def _yarn(scaling: dict[str, Any], context: int, length: int) -> dict[str, Any]:
    factor = scaling["factor"]
    original = scaling.get(_ORIGINAL) or context
    if length > original * factor:
        raise UnsupportedError(
            f"The model's YaRN reaches {int(original * factor)} tokens, not {length}. Lower "
            "max_model_len, or raise the factor in rope_scaling."
        )
    return {
        "factor": factor,
        _ORIGINAL: original,
        "attn_factor": yarn_scale(scaling) / _magnitude(scaling),
        **{key: scaling[key] for key in ("beta_fast", "beta_slow") if scaling.get(key)},
    }
