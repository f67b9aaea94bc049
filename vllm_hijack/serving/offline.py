"""The token ids of a prompt that reaches an engine without passing the OpenAI server."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from vllm_hijack.compat import media
from vllm_hijack.core.errors import UnsupportedError

#: A chat template wrote the text that is being tokenized, with every special token that it needs.
FROM_TEMPLATE: ContextVar[bool] = ContextVar("from_template", default=False)
#: The `chat_template_kwargs` of the `LLM.chat` that is running.
VARIABLES: ContextVar[dict[str, Any] | None] = ContextVar("variables", default=None)
#: The settings of the request that is being added. vLLM doesn't give them to its preprocessor.
PARAMS: ContextVar[Any] = ContextVar("params", default=None)


def with_one_bos(preprocessor: Any, prompt: Any, inputs: Any) -> Any:
    """Before 0.8.5, an image's processor adds a BOS token to a prompt that came with its own."""
    twice = preprocessor.tokenizer and [preprocessor.get_bos_token_id()] * 2
    if media.decoder_ids(inputs)[:2] != twice:
        return inputs
    had_one = FROM_TEMPLATE.get() if isinstance(prompt, str) else list(prompt[:2]) != twice
    return media.without_first_token(inputs) if had_one else inputs


def truncated(preprocessor: Any, prompt: Any, inputs: Any, prompt_adapter_request: Any) -> Any:
    """A tokenized prompt, cut to its last `truncate_prompt_tokens`.

    An image counts as its placeholder, so a prompt that the server has cut is short enough.
    """
    if not (keep := getattr(PARAMS.get(), "truncate_prompt_tokens", None)):
        return inputs
    keep = preprocessor.model_config.max_model_len if keep == -1 else keep
    # Where there is an encoder, it takes the prompt. From 0.6.4 it has inputs of its own.
    holder = inputs.get("encoder", inputs)
    side = "encoder_" if "encoder_prompt_token_ids" in holder else ""
    ids = holder[f"{side}prompt_token_ids"]
    virtual = getattr(prompt_adapter_request, "prompt_adapter_num_virtual_tokens", 0)
    length, data = len(ids) - virtual, holder.get(f"{side}multi_modal_data")
    if media.is_expanded(inputs):
        given = prompt.get("encoder_prompt", prompt)
        data, tokenizer = given["multi_modal_data"], preprocessor.tokenizer.get_lora_tokenizer(None)
        special = {"add_special_tokens": False} if FROM_TEMPLATE.get() else {}
        length = len(given.get("prompt_token_ids") or tokenizer.encode(given["prompt"], **special))
    if length <= keep:
        return inputs
    if data:
        raise UnsupportedError(
            f"truncate_prompt_tokens={keep} would cut a prompt of {length} tokens "
            f"that has {' and '.join(data)} input, and might cut its placeholders. Shorten the "
            "text yourself."
        )
    holder[f"{side}prompt_token_ids"] = [*ids[:virtual], *ids[-keep:]]
    return inputs
