"""Images, and the other media that a prompt may come with."""

from __future__ import annotations

import asyncio
from typing import Any

from vllm_hijack import around
from vllm_hijack.checkpoint import setting
from vllm_hijack.compat import scheduling
from vllm_hijack.compat.configs import switch
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.facts import facts_of
from vllm_hijack.runtime import placeholders
from vllm_hijack.serving import images
from vllm_hijack.serving.media import fetching
from vllm_hijack.serving.media.fetching import RULES, Rules
from vllm_hijack.startup import stages
from vllm_hijack_patches.startup import within

_RUNNER, _MEDIA = "vllm.worker.model_runner", "vllm.multimodal.utils"
_CHAT, _CONNECTION = "vllm.entrypoints.chat_utils", "vllm.connections.HTTPConnection"
_PREPROCESSOR, _CONNECTOR = "vllm.inputs.preprocess.InputPreprocessor", f"{_MEDIA}.MediaConnector"
_FETCH_LATER = {"0.6.2": f"{_MEDIA}.async_fetch_image", "0.7.0": f"{_CONNECTOR}.fetch_image_async"}

on_arrival = around(
    "serving.images",
    {"0.6.2": "vllm.inputs.registry.InputRegistry.process_input", "0.8.5": ""},
    how="decorate",
    outside="serving.chat_ids",
    reason="""Refuse on arrival images that don't match their placeholders, or can't be processed.

    vLLM finds out in a step, and the engine dies.""",
)(images.process_input)
on_arrival.also({"0.6.4": f"{_PREPROCESSOR}._process_multimodal"})(images.process_at_once)
on_arrival.also({"0.6.4": f"{_PREPROCESSOR}._process_multimodal_async"})(
    images.process_at_once_async
)

in_steps = around(
    "executor.image_steps",
    f"{_RUNNER}.ModelInputForGPUBuilder._compute_multi_modal_input",
    how="decorate",
    outside="platform.cuda_literals",
    reason="""Put an image into its own placeholders, once.

    vLLM sends it again with later chunks and with decode steps, and takes a generated token for a
    placeholder. Either ends the engine.""",
)(placeholders.add_to_step)
in_steps.also(f"{_RUNNER}.GPUModelRunnerBase.load_model")(placeholders.load_model)


@around(
    "executor.whole_images",
    scheduling.COUNT,
    how="decorate",
    requires="serving.images",
)
def whole_images(
    self: Any,
    seq_group: Any,
    status: Any,
    enable_chunking: bool,
    budget: Any,
    *a: Any,
    original: Any,
    **k: Any,
) -> Any:
    """With chunked prefill, let a prompt wait for a step that has room for all of its images."""
    count = original(self, seq_group, status, enable_chunking, budget, *a, **k)
    waits = enable_chunking and status._name_ == "WAITING"
    if waits and scheduling.tokens_in(count) < placeholders.first_chunk(seq_group.seqs[0]):
        return scheduling.with_tokens(count, 0)
    return count


@around("serving.image_decoding", _FETCH_LATER)
async def image_decoding(original: Any, image_url: str, *args: Any, **kwargs: Any) -> Any:
    """Decode an image that came within the request on a thread. A large one takes seconds."""
    if not image_url.startswith("data:"):  # vLLM's HTTP client belongs to this event loop
        return await original(image_url, *args, **kwargs)
    return await asyncio.to_thread(lambda: asyncio.run(original(image_url, *args, **kwargs)))


@around(
    "serving.pictures", {"0.6.2": f"{_MEDIA}._load_image_from_bytes", "0.7.0": ""}, how="replace"
)
def pictures(original: Any, b: bytes) -> Any:
    """Read an image as a viewer shows it, and refuse by name one that is corrupt or too large.

    vLLM ignores a photograph's rotation, and shows whatever colour lies beneath transparency.
    """
    from vllm_hijack.serving.media.pictures import decode

    return decode(b)


@pictures.also({"0.7.0": "vllm.multimodal.image.ImageMediaIO.load_bytes"})
def in_mode(original: Any, self: Any, data: bytes) -> Any:
    from vllm_hijack.serving.media.pictures import decode

    return decode(data).convert(self.image_mode)


@pictures.also(
    {"0.6.2": f"{_MEDIA}._load_image_from_data_url", "0.7.0": f"{_CONNECTOR}._load_data_url"},
    expect=("(image_url)", "(self, url_spec, media_io)"),
)
def data_url(original: Any, *args: Any) -> Any:
    try:
        return original(*args)
    except UnsupportedError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise UnsupportedError(
            f"An image's data URL can't be read: {error}. Write it as data:image/png;base64, and "
            "then the whole file in base64."
        ) from error


@around(
    "serving.media_fetching",
    f"{_CHAT}.parse_chat_messages",
    requires=("serving.pictures", "config.later_arguments"),
    outside=("serving.image_decoding", "serving.aside"),
)
def media_fetching(original: Any, messages: Any, model_config: Any, tokenizer: Any) -> Any:
    """Backport `--allowed-media-domains` and `--allowed-local-media-path`, and limit a fetch.

    vLLM takes any number of bytes from any host, and follows any redirect.
    """
    with setting(RULES, facts_of(model_config).media_rules or Rules()):
        return original(messages, model_config, tokenizer)


within(media_fetching, stages.make_model_config)


@media_fetching.also(f"{_CHAT}.parse_chat_messages_futures")
def fetch_later(original: Any, messages: Any, model_config: Any, tokenizer: Any) -> Any:
    conversation, coming = original(messages, model_config, tokenizer)

    async def by_the_rules() -> Any:
        with setting(RULES, facts_of(model_config).media_rules or Rules()):
            return await coming

    return conversation, by_the_rules()


@media_fetching.also({"0.7.0": f"{_CONNECTOR}._load_file_url"})
def load_file(original: Any, self: Any, url_spec: Any, media_io: Any) -> Any:
    if rules := RULES.get():
        return media_io.load_bytes(fetching.read_file(url_spec.geturl(), rules))
    return original(self, url_spec, media_io)


@media_fetching.also({"0.6.2": f"{_MEDIA}.fetch_image", "0.7.0": ""})
def fetch_image(original: Any, image_url: str, **kwargs: Any) -> Any:
    from vllm_hijack.serving.media.pictures import decode

    if (rules := RULES.get()) and image_url.startswith("file:"):
        return decode(fetching.read_file(image_url, rules))
    return original(image_url, **kwargs)


@media_fetching.also(_FETCH_LATER)
async def async_fetch_image(original: Any, image_url: str, **kwargs: Any) -> Any:
    from vllm_hijack.serving.media.pictures import decode

    if not (rules := RULES.get()) or image_url.startswith("data:"):
        return await original(image_url, **kwargs)
    if image_url.startswith("file:"):
        raw = await asyncio.to_thread(fetching.read_file, image_url, rules)
    else:
        raw = await fetching.download(image_url, rules, switch("VLLM_IMAGE_FETCH_TIMEOUT"))
    return await asyncio.to_thread(decode, raw)


@media_fetching.also(f"{_CONNECTION}.get_bytes")
def get_bytes(original: Any, self: Any, url: str, *, timeout: float | None = None) -> bytes:
    if rules := RULES.get():
        return fetching.download_now(url, rules, timeout)
    return original(self, url, timeout=timeout)


@media_fetching.also(f"{_CONNECTION}.async_get_bytes")
async def async_get_bytes(original: Any, self: Any, url: str, *, timeout: Any = None) -> bytes:
    if rules := RULES.get():
        return await fetching.download(url, rules, timeout)
    return await original(self, url, timeout=timeout)
