"""Load a tokenizer that a newer transformers saved, or that was written for an older one."""

from __future__ import annotations

import copy
import inspect
import json
import logging
from functools import partial
from pathlib import Path
from typing import Any, Callable

from transformers import PreTrainedTokenizerFast, tokenization_utils_base
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import cached_file

from vllm_hijack.compat.dependencies import is_at

_WHERE = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_GENERIC = ("TokenizersBackend", "PythonBackend")


def load_tokenizer(auto: Callable[..., Any], name: Any, *inputs: Any, **options: Any) -> Any:
    """What `auto`, which is `AutoTokenizer.from_pretrained`, gives in the release that saved it."""
    if options.get("gguf_file") or is_at("transformers", ">=5"):
        return auto(name, *inputs, **options)
    where = {key: options[key] for key in _WHERE if key in options}
    saved = get_tokenizer_config(name, **where)
    find = partial(
        cached_file,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **where,
    )
    named = _named_tokens(saved)
    settings = {**_special_tokens(saved, named), **(_chat_templates(find) if saved else {})}
    # transformers 5 keeps the whole pipeline in tokenizer.json. The older class of the same name
    # would rebuild parts of it, such as the leading BOS, from keys that are no longer saved.
    whole = saved.get("backend") == "tokenizers" or saved.get("tokenizer_class") in _GENERIC
    remote = "auto_map" in saved and options.get("trust_remote_code")
    if whole and not remote and (file := find("tokenizer.json")):
        splitter = json.loads(Path(file).read_bytes()).get("pre_tokenizer") or {}
        settings["add_prefix_space"] = splitter.get("add_prefix_space", False)
        settings["clean_up_tokenization_spaces"] = saved.get("clean_up_tokenization_spaces", False)
        auto = _load_generic
    tokenizer = auto(name, *inputs, **{**settings, **options})
    for key, token in named.items():
        if key not in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:  # 4.45 hides them from chat templates
            tokenizer.SPECIAL_TOKENS_ATTRIBUTES = [*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, key]
            vars(tokenizer).update({key: token, f"_{key}": token})
    return tokenizer


def _load_generic(*inputs: Any, use_fast: bool = True, **options: Any) -> Any:
    def is_news(record: logging.LogRecord) -> bool:
        return "is not the same type as the class" not in record.getMessage()

    tokenization_utils_base.logger.addFilter(is_news)
    try:
        return PreTrainedTokenizerFast.from_pretrained(*inputs, **options)
    finally:
        tokenization_utils_base.logger.removeFilter(is_news)


def _named_tokens(saved: dict[str, Any]) -> dict[str, str]:
    """The model's own special tokens, such as `image_token`."""
    extra = saved.get("extra_special_tokens")
    named = dict(extra) if isinstance(extra, dict) else {}
    if "backend" in saved and "auto_map" not in saved:
        named.update({key: saved[key] for key in saved if key.endswith("_token")})
    usual = PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES
    return {key: own for key, own in named.items() if key not in usual and isinstance(own, str)}


def _special_tokens(saved: dict[str, Any], named: dict[str, str]) -> dict[str, Any]:
    extra = saved.get("extra_special_tokens", {})
    if isinstance(extra, dict):
        return {"extra_special_tokens": {**extra, **named}} if named else {}
    listed = list(saved.get("additional_special_tokens") or [])
    listed += [token for token in extra or [] if token not in listed]
    return {"extra_special_tokens": named, "additional_special_tokens": listed}


def _chat_templates(find: Callable[[str], str | None]) -> dict[str, Any]:
    """The templates in files of their own, where transformers is too old to look for them."""
    files = {}
    if not hasattr(tokenization_utils_base, "CHAT_TEMPLATE_DIR"):
        files["default"] = find("chat_template.jinja")
        # The only other one that `apply_chat_template` picks by itself.
        files["tool_use"] = files["default"] and find("additional_chat_templates/tool_use.jinja")
    texts = {name: Path(file).read_text("utf-8") for name, file in files.items() if file}
    return {"chat_template": texts if len(texts) > 1 else texts["default"]} if texts else {}


def accept_padding_side(tokenizer: Any) -> Any:
    """Let a `_pad` from before transformers 4.45, such as ChatGLM's, take `padding_side`."""
    kind = type(tokenizer)  # vLLM makes a subclass for each tokenizer, so no other one changes
    if not (pad := getattr(kind, "_pad", None)) or any(
        parameter.name == "padding_side" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(pad).parameters.values()
    ):
        return tokenizer

    def _pad(self: Any, *args: Any, padding_side: str | None = None, **kwargs: Any) -> Any:
        if padding_side not in (None, self.padding_side):
            self = copy.copy(self)
            self.padding_side = padding_side
        return pad(self, *args, **kwargs)

    kind._pad = _pad
    return tokenizer


def as_in_transformers_4(tokenizer: Any) -> Any:
    """Make a tokenizer of transformers 5 one that vLLM, and programs written for it, can use."""
    if hasattr(type(tokenizer), "all_special_tokens_extended"):
        return tokenizer
    kind: Any = type(tokenizer)

    class Older(kind):
        @property
        def all_special_tokens_extended(self) -> list[Any]:
            return list(self.all_special_tokens)

        def apply_chat_template(self, *args: Any, return_dict: bool = False, **kwargs: Any) -> Any:
            return super().apply_chat_template(*args, return_dict=return_dict, **kwargs)

    Older.__name__ = kind.__name__
    tokenizer.__class__ = Older
    return tokenizer
