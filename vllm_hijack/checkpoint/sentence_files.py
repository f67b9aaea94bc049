"""What sentence-transformers saves beside a checkpoint, in its older format and its newer."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from vllm_hijack.checkpoint.beside import find, optional
from vllm_hijack.checkpoint.text import read_json
from vllm_hijack.core.errors import UnsupportedError, shorten

#: Each pooling mode with its older key, in the order in which several are joined.
MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_OLDER_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TASKS = ("feature-extraction", "sequence-classification")


class Dense(NamedTuple):
    """A linear layer after the pooling."""

    folder: str
    outputs: int
    #: The name of a class in `torch.nn`.
    activation: str
    residual: bool


@dataclass(frozen=True)
class Saved:
    #: Empty for a cross-encoder.
    modes: tuple[str, ...]
    #: What follows the pooling, in order. None normalises.
    steps: tuple[Dense | None, ...]
    length: int | None
    lower_case: bool
    #: The default prompt, which goes before every text.
    prefix: str
    dimensions: int | None


def modules_of(model: Any) -> list[tuple[str, str]]:
    """The name of each module's class, and its folder. There are none without `modules.json`."""
    if not (file := find(model, "modules.json")):
        return []
    try:
        listed = json.loads(Path(file).read_bytes())
        return [(_class_of(own["type"]), own["path"].strip("/")) for own in listed]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UnsupportedError(
            f"{file} must be a JSON list of modules, each with a type and a path: {error!r}. Fix "
            "it, or download it again."
        ) from None


def _class_of(dotted: str) -> str:
    return dotted.rpartition(".")[2] if dotted.startswith("sentence_transformers.") else dotted


def read(model: Any) -> Saved | None:
    """Raises UnsupportedError for whatever would change the result and is not done here."""
    if not (modules := modules_of(model)):
        return None
    names = [name for name, _ in modules]
    known = names[1:2] in ([], ["Pooling"]) and set(names[2:]) <= {"Dense", "Normalize", "Dropout"}
    if modules[0] != ("Transformer", "") or not known:
        raise _refusal(model, f"the modules {shorten(modules, 200)}")
    files = (find(model, f"sentence_{name}_config.json") for name in _OLDER_NAMES)
    text = read_json(file) if (file := next(filter(None, files), None)) else {}
    whole = optional(model, "config_sentence_transformers.json")
    pooling = _settings(model, modules[1][1]) if modules[1:] else {}
    prompts = whole.get("prompts")
    prefix = isinstance(prompts, dict) and prompts.get(str(whole.get("default_prompt_name")))
    beyond = {
        "a chat template around each text": "message" in (text.get("modality_config") or ()),
        "processing_kwargs": text.get("processing_kwargs"),
        "another transformer_task": text.get("transformer_task", _TASKS[0]) not in _TASKS,
        "a default prompt with include_prompt off": prefix and not pooling.get("include_prompt", 1),
    }
    if asked := [what for what, value in beyond.items() if value]:
        raise _refusal(model, " and ".join(asked))
    after = [(name, path) for name, path in modules[2:] if name != "Dropout"]
    return Saved(
        modes=_modes(model, pooling) if modules[1:] else (),
        steps=tuple(_dense(model, path) if name == "Dense" else None for name, path in after),
        length=_count(model, text, "max_seq_length"),
        lower_case=bool(text.get("do_lower_case")),
        prefix=str(prefix or ""),
        dimensions=_count(model, whole, "truncate_dim"),
    )


def _settings(model: Any, folder: str) -> dict[str, Any]:
    name = PurePosixPath(folder, "config.json")
    if ".." in name.parts or not folder or not (file := find(model, str(name))):
        raise UnsupportedError(
            f"The modules.json of {model.model} names the folder {shorten(folder)}, but the "
            "checkpoint has no config.json there. Download it again, with its folders."
        )
    return read_json(file)


def _modes(model: Any, settings: dict[str, Any]) -> tuple[str, ...]:
    older = [mode for mode, key in MODES.items() if settings.get(f"pooling_mode_{key}")]
    given = settings.get("pooling_mode") or older or "mean"
    modes = tuple(map(str, given)) if isinstance(given, list) else (str(given),)
    if not set(modes) <= MODES.keys():
        raise _refusal(model, f"the pooling_mode {shorten(given)}")
    return modes


def _dense(model: Any, folder: str) -> Dense:
    settings = _settings(model, folder)
    ends = {settings.get(f"module_{end}_name") for end in ("input", "output")}
    outputs = _count(model, settings, "out_features")
    if not (outputs and ends <= {None, "sentence_embedding"}):
        raise _refusal(model, f"a layer in {folder} that is not on the sentence's embedding")
    activation = activation_named(model, settings.get("activation_function", "torch.nn.Tanh"))
    return Dense(folder, outputs, activation, bool(settings.get("use_residual")))


def activation_named(model: Any, dotted: Any) -> str:
    """The name in `torch.nn` of an activation that a file names. No other code is imported."""
    name = str(dotted).rpartition(".")[2]
    plain = name in ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU", "Softplus")
    if not (str(dotted).startswith("torch.nn.") and plain):
        raise _refusal(model, f"the activation {shorten(dotted)}")
    return name


def _count(model: Any, settings: dict[str, Any], key: str) -> int | None:
    value = settings.get(key)
    if value is not None and not (type(value) is int and value > 0):
        raise UnsupportedError(
            f"{key} in the sentence-transformers files of {model.model} is {shorten(value)}. It "
            "must be a whole number above 0."
        )
    return value


def _refusal(model: Any, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The sentence-transformers files of {model.model} ask for {what}, which vllm_hijack "
        "doesn't compute. Run this model with sentence-transformers."
    )
