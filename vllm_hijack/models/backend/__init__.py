"""The Transformers backend: a Hugging Face causal LM as a vLLM model.

`probe` runs a weightless copy of the model to find out how it may be run, and says so in a `Plan`.
`engine` fits the engine's config to the plan, and the classes in `model` carry it out.
"""

from __future__ import annotations

from typing import Any

from vllm_hijack.core.errors import UnsupportedError

#: The first release whose models get their masks through an interface.
NEEDS = "4.53"


def adapt(hf_class: type, hf_config: Any) -> type:
    """The vLLM model class that runs `hf_class`."""
    _check_transformers(hf_class)
    from vllm_hijack.models.backend.model import class_for

    return class_for(hf_class, hf_config)


def configure(hf_class: type, engine_config: Any) -> None:
    """Fit the engine's config to the model, or raise UnsupportedError."""
    _check_transformers(hf_class)
    from vllm_hijack.models.backend.engine import fit

    fit(hf_class, engine_config)


def _check_transformers(hf_class: type) -> None:
    from packaging.version import Version
    from transformers import __version__

    if Version(__version__).release < Version(NEEDS).release:
        raise UnsupportedError(
            f"{hf_class.__name__} runs on the Transformers backend, which needs transformers "
            f"{NEEDS} or later, not {__version__}. Run: pip install 'transformers>={NEEDS},<5'"
        )
