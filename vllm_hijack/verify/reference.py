"""The judge of `verify`: transformers on the host, in a process that never imports vLLM."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

from vllm_hijack.checkpoint import older_view
from vllm_hijack.checkpoint.formats import build_config
from vllm_hijack.core import child
from vllm_hijack.core.errors import HijackError, some
from vllm_hijack.verify import layers

Prompts = list[list[int]]


def judge(
    folder: str, engine: dict[str, Any], prompts: Prompts, tokens: Prompts, dtype: str
) -> dict[str, Any]:
    """Feed transformers the engine's own tokens, and measure the engine's logits against its."""
    exact, states = _run(load(engine, "float32"), prompts, tokens)
    own_error, own_states = None, states
    if dtype != "float32":
        rounded, own_states = _run(load(engine, dtype), prompts, tokens)
        own_error = _error(rounded, exact)
    errors = {place: layers.distance(own_states[place], states[place]) for place in states}
    torch.save(
        {place: (states[place], errors[place]) for place in states}, Path(folder, "layers.pt")
    )
    alone, *others = (Path(folder, f"{name}.pt") for name in ("alone", "batched", "cached"))
    logits = torch.load(alone, weights_only=True)
    return {
        "transformers": transformers.__version__,
        "agreeing": int((exact.argmax(-1) == torch.tensor(tokens)).sum()),
        "own_error": own_error,
        "alone": _error(logits, exact),
        **{p.stem: _error(torch.load(p, weights_only=True), logits) for p in others if p.exists()},
    }


def _error(logits: torch.Tensor, expected: torch.Tensor) -> dict[str, float | None]:
    """None where the engine gave a NaN or an infinity, which JSON can't hold."""
    width = min(logits.shape[-1], expected.shape[-1])  # either may pad the vocabulary
    wrong = (logits[..., :width] - expected[..., :width]).double()
    sizes = {"largest": wrong.abs().max().item(), "rms": wrong.square().mean().sqrt().item()}
    return {name: size if math.isfinite(size) else None for name, size in sizes.items()}


def load(engine: dict[str, Any], dtype: str) -> Any:
    name, options = engine["model"], {k: engine[k] for k in ("revision", "trust_remote_code")}
    try:
        saved, _ = PretrainedConfig.get_config_dict(name, revision=engine["revision"])
        config = None
        if "rope_parameters" in saved and not (saved.get("auto_map") or older_view.IS_NEEDED):
            # transformers 4 would ignore this format, and so compute another model.
            kind = type(AutoConfig.for_model(saved["model_type"]))
            config = build_config(kind, saved, kind.from_dict)
        model, loaded = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            torch_dtype=getattr(torch, dtype),
            attn_implementation="eager",
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # the model's code, which may raise anything
        raise HijackError(
            f"There is nothing to compare with: transformers {transformers.__version__} can't load "
            f"{name}. {type(error).__name__}: {str(error)[:400]}"
        ) from error
    if loaded["missing_keys"]:
        raise HijackError(
            "There is nothing to compare with: transformers finds no "
            f"{some(loaded['missing_keys'])} in {name}, and would make them up. Check that its "
            "config describes its weights."
        )
    return model.eval()


@torch.no_grad()
def _run(model: Any, prompts: Prompts, tokens: Prompts) -> tuple[torch.Tensor, dict[Any, Any]]:
    """The logits of each new token, and the last prompt's hidden states."""
    logits = []
    for prompt, own in zip(prompts, tokens):
        with layers.recorded(model, model.config.get_text_config()) as calls:
            output = model(torch.tensor([prompt + own[:-1]]), use_cache=False)
        logits.append(output.logits[0, len(prompt) - 1 :].float())
    return torch.stack(logits), {place: own[0][0].float() for place, own in calls.items() if own[0]}


if __name__ == "__main__":
    child.answer(judge)
