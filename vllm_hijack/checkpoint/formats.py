"""Convert a `config.json` of transformers 5 for a config class of transformers 4.

This comes before the class is built, which would reject the new keys or default the old ones.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any, Callable

from vllm_hijack import families
from vllm_hijack.checkpoint import rope

Settings = dict[str, Any]


def build_config(kind: type, saved: Settings, build: Callable[[Settings], Any]) -> Any:
    """Call `build`, which makes a config of class `kind`, with `saved` in the older format."""
    declared = inspect.signature(kind).parameters
    if "rope_parameters" in declared:  # remote code written for transformers 5
        return build(saved)
    settings = in_older_format(saved)
    flat = families.by_type(settings.get("model_type")).flat
    if flat and settings.get("text_config"):
        settings = {**settings["text_config"], **settings}
        if "text_config" not in declared:
            del settings["text_config"]
    try:
        return build(copy.deepcopy(settings))
    except ValueError:
        # Some classes allow only the kinds and keys of scaling of their day. They get it later.
        withheld = [(path, part["rope_scaling"]) for path, part in _scaled(settings)]
        if not withheld:
            raise
    for _, part in list(_scaled(settings)):
        part["rope_scaling"] = None
    config = build(settings)
    for path, scaling in withheld:
        owner = config
        for key in path:
            owner = owner[key] if isinstance(owner, dict) else getattr(owner, key)
        owner.update({"rope_scaling": scaling})
    return config


def in_older_format(saved: Settings) -> Settings:
    """A copy of `saved`, with the older keys added to it and to the configs inside it."""
    settings: Settings = _converted(saved)
    if settings.get("rope_parameters"):
        for key, only in families.by_type(settings.get("model_type")).taken_for_granted.items():
            if settings.get(key) not in (None, only):
                raise rope.needs_5(settings, f"{key}={settings[key]!r}")
    return settings


def _converted(value: Any, name: str = "config") -> Any:
    if isinstance(value, list):
        return [_converted(item, "") for item in value]
    if not isinstance(value, dict):
        return value
    if set(value) == {"__float__"}:  # infinity and NaN, in strict JSON
        return float(value["__float__"])
    settings = {key: _converted(item, str(key)) for key, item in value.items()}
    if name.endswith("config") or "model_type" in settings:
        if re.fullmatch(r"(b?float|u?int)\d\w*|half|float|double", str(settings.get("dtype"))):
            settings["torch_dtype"] = settings["dtype"]
        rope.from_parameters(settings)
        family = families.by_type(settings.get("model_type"))
        # An older config may hold a default under the newer key, beside its real value.
        for newer, older in family.older_keys.items():
            if newer in settings and settings.get("rope_parameters"):
                settings[older] = settings[newer]
        if family.convert:
            family.convert(settings)
    return settings


def _scaled(settings: Settings, path: tuple[str, ...] = ()) -> Iterator[tuple[Any, Settings]]:
    if settings.get("rope_scaling"):
        yield path, settings
    for key, part in settings.items():
        if isinstance(part, dict) and str(key).endswith("_config"):
            yield from _scaled(part, (*path, key))
