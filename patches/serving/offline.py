"""What the OpenAI server does to a prompt, and `LLM` and the engines don't."""

from __future__ import annotations

from typing import Any

from vllm_hijack import around
from vllm_hijack.checkpoint import setting
from vllm_hijack.serving import offline

_PREPROCESSOR = "vllm.inputs.preprocess.InputPreprocessor"
_TAKES = [f"(self, request_id, {prompt}, params, ...)" for prompt in ("inputs", "prompt")]


@around("serving.chat_ids", "vllm.entrypoints.llm.LLM.chat", fixed_in="0.8.5")
def chat_ids(original: Any, self: Any, messages: Any, *args: Any, **kwargs: Any) -> Any:
    """Give `LLM.chat` the ids of `apply_chat_template`. vLLM adds a second BOS token to them."""
    with setting(offline.FROM_TEMPLATE, True):
        return original(self, messages, *args, **kwargs)


@chat_ids.also(f"{_PREPROCESSOR}._tokenize_prompt")
def tokenize(original: Any, self: Any, prompt: str, lora_request: Any) -> Any:
    if not offline.FROM_TEMPLATE.get():
        return original(self, prompt, lora_request)
    tokenizer = self.get_tokenizer_group().get_lora_tokenizer(lora_request)
    return tokenizer.encode(prompt, add_special_tokens=False)


@chat_ids.also({"0.6.4": f"{_PREPROCESSOR}._process_multimodal"})
def beside_images(original: Any, self: Any, prompt: Any, *args: Any, **kwargs: Any) -> Any:
    return offline.with_one_bos(self, prompt, original(self, prompt, *args, **kwargs))


@chat_ids.also({"0.6.4": f"{_PREPROCESSOR}._process_multimodal_async"})
async def beside_images_async(original: Any, self: Any, prompt: Any, *a: Any, **k: Any) -> Any:
    return offline.with_one_bos(self, prompt, await original(self, prompt, *a, **k))


@around(
    "serving.chat_variables",
    "vllm.entrypoints.llm.LLM.chat",
    outside=("serving.chat_ids", "serving.own_templates"),
)
def chat_variables(original: Any, self: Any, messages: Any, *args: Any, **kwargs: Any) -> Any:
    """Backport `chat_template_kwargs` to `LLM.chat`."""
    with setting(offline.VARIABLES, kwargs.pop("chat_template_kwargs", None)):
        return original(self, messages, *args, **kwargs)


@chat_variables.also("vllm.entrypoints.chat_utils.apply_hf_chat_template")
def with_variables(original: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
    return original(tokenizer, *args, **{**kwargs, **(offline.VARIABLES.get() or {})})


@around("serving.truncate_prompt", "vllm.engine.llm_engine.LLMEngine.add_request", expect=_TAKES)
def truncate_prompt(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Honour `truncate_prompt_tokens` in `LLM` and the engines. Only vLLM's server reads it."""
    with setting(offline.PARAMS, args[2] if args[2:] else kwargs.get("params")):
        return original(self, *args, **kwargs)


@truncate_prompt.also(
    "vllm.engine.async_llm_engine._AsyncLLMEngine.add_request_async",
    expect=[f"async {signature}" for signature in _TAKES],
)
async def add_async(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    with setting(offline.PARAMS, args[2] if args[2:] else kwargs.get("params")):
        return await original(self, *args, **kwargs)


@truncate_prompt.also(f"{_PREPROCESSOR}.preprocess", expect="(self, ...)")
def preprocess(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    return _truncated(self, original(self, *args, **kwargs), args, kwargs)


@truncate_prompt.also(f"{_PREPROCESSOR}.preprocess_async", expect="async (self, ...)")
async def preprocess_async(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    return _truncated(self, await original(self, *args, **kwargs), args, kwargs)


def _truncated(preprocessor: Any, inputs: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    prompt = args[0] if args else kwargs.get("prompt")
    return offline.truncated(preprocessor, prompt, inputs, kwargs.get("prompt_adapter_request"))
