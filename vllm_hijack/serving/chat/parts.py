"""Show a chat template each image where its message has it, as the model's processor does."""

from __future__ import annotations

from typing import Any

from vllm_hijack.models.vision.plan import Vision


class Content(str):
    """A message's text with a placeholder for each image. It remembers the parts."""

    parts: list[dict[str, str]]
    #: The processor's template.
    template: str | None


def content_of(given: list[Any], vision: Vision, text: Any) -> Content:
    """`given` has passed vLLM's checks, and `text` is what vLLM made of it."""
    parts = [part for part in map(_part, given) if part.get("text") != ""]
    if shows := any(part["type"] != "text" for part in parts):
        text = "".join(own.get("text") or vision.markers[own["type"]].text for own in parts)
    elif not isinstance(text, str):
        text = "\n".join(part["text"] for part in parts)
    content = Content(text)
    content.parts, content.template = parts if shows else [], vision.template
    return content


def _part(given: Any) -> dict[str, str]:
    if isinstance(given, str):
        return {"type": "text", "text": given}
    kind = given.get("type") or next(key for key in given if key.endswith("_url"))
    if kind.endswith("_url"):
        return {"type": kind.removesuffix("_url")}
    return {"type": "text", "text": given.get(kind) or ""}


def render(original: Any, tokenizer: Any, conversation: Any, chat_template: Any, **k: Any) -> Any:
    contents = [own for m in conversation if isinstance(own := m.get("content"), Content)]
    if not contents:
        return original(tokenizer, conversation=conversation, chat_template=chat_template, **k)
    processors, tokenizers = contents[0].template, getattr(tokenizer, "chat_template", None)
    if processors and not chat_template:
        suits = any(own.parts for own in contents) and (not k.get("tools") or "tools" in processors)
        chat_template = processors if suits or not tokenizers else None
    template = str(chat_template or tokenizers)

    def shown(content: Any) -> Any:
        if "image" not in template:  # it knows nothing of parts
            return str(content)
        parts = getattr(content, "parts", None)
        if parts or "is string" in template:
            return parts or str(content)
        return [{"type": "text", "text": str(content)}]

    messages = [
        {**own, "content": shown(own["content"])} if isinstance(own.get("content"), str) else own
        for own in conversation
    ]
    return original(tokenizer, conversation=messages, chat_template=chat_template, **k)
