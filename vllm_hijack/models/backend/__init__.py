"""The Transformers backend: a Hugging Face causal LM as a vLLM model.

`probe` runs a weightless copy of the model to find out how it may be run, and says so in a `Plan`.
`engine` fits the engine's config to the plan, and the classes in `model` carry it out.
"""

from __future__ import annotations

from typing import Any

from vllm_hijack.compat.dependencies import is_at, version
from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.facts import facts_of
from vllm_hijack.models.backend.plan import Plan

#: The first release whose models get their masks through an interface.
NEEDS = "4.53"


def adapt(hf_class: type, model_config: Any) -> type:
    """The vLLM model class that runs `hf_class`."""
    facts = facts_of(model_config)
    facts.backend = facts.backend or probe_for(hf_class, model_config)  # with no engine's config
    from vllm_hijack.models.backend.model import class_for

    return class_for(hf_class, facts.backend, facts.states, facts.vision)


def probe_for(hf_class: type, model_config: Any, ranks: int = 1, stages: int = 1) -> Plan:
    if not is_at("transformers", f">={NEEDS}"):
        raise UnsupportedError(
            f"{hf_class.__name__} runs on the Transformers backend, which needs transformers "
            f"{NEEDS} or later, not {version('transformers')}. Run: pip install "
            f"'transformers>={NEEDS},<5'"
        )
    from vllm_hijack.models.backend.probe import Engine, make_plan

    engine = Engine(model_config.max_model_len, ranks, stages, bool(model_config.quantization))
    return make_plan(hf_class, model_config.hf_config, engine)
