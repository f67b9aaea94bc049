"""Build a Hugging Face model without its weights, and call it."""

from __future__ import annotations

import copy
import inspect
from functools import lru_cache
from typing import Any, Callable

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PretrainedConfig
from transformers.modeling_utils import no_init_weights

from vllm_hijack.checkpoint.rope import state_yarn_factor


class _NothingHuge(TorchFunctionMode):
    """A layer's experts, allocated only to become a parameter, may be more than the memory."""

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f is torch.empty:
            blank = f(*args, **{**(kwargs or {}), "device": "meta"})
            if blank.numel() > 1 << 24:
                return blank
        return f(*args, **kwargs or {})


def build_empty(hf_class: type, hf_config: Any, attention: str) -> Any:
    """The model with its parameters on the meta device. Buffers are real, as it made them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    config = _config_for(hf_class, hf_config)
    config._attn_implementation = attention
    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    with hook, no_init_weights(), _NothingHuge():
        model = hf_class(config)
    model.tie_weights()
    return model.eval()


def fill(model: nn.Module, make: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    """Put `make(name, parameter)` in each parameter's place. Tied parameters stay tied."""
    made: dict[torch.Tensor, nn.Parameter] = {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if old not in made:
            made[old] = nn.Parameter(make(name, old), requires_grad=False)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, made[old])


def call(model: Any, input_ids: torch.Tensor, **offered: Any) -> Any:
    """Run the forward with those of the arguments that it names."""
    names = _parameters(type(model).forward)
    return model(input_ids, **{key: value for key, value in offered.items() if key in names})


def logits_of(output: Any) -> torch.Tensor:
    """`[tokens, vocabulary]`, from the forward's result for a batch of one."""
    return (output.logits if hasattr(output, "logits") else output[0])[0]


@lru_cache(maxsize=16)
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _config_for(hf_class: Any, hf_config: Any) -> Any:
    config = copy.deepcopy(hf_config)
    if type(getattr(config, "text_config", None)) is hf_class.config_class is not type(config):
        config = config.text_config
    if window := getattr(config, "interleaved_sliding_window", None):  # hidden from vLLM only
        config.sliding_window = window
    state_yarn_factor(config.get_text_config())
    # transformers builds a model within a model in the dtype that its own config names.
    for part in vars(config).values():
        if isinstance(part, PretrainedConfig):
            part.torch_dtype = torch.get_default_dtype()
    # What a checkpoint was last trained or inspected with is of no use here.
    for key in ("output_attentions", "output_hidden_states", "output_router_logits"):
        if getattr(config, key, False):
            setattr(config, key, False)
    config.return_dict = True
    return config
