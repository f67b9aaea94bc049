"""Tiny PEFT adapters, and the merged models that they must equal."""

import json
import re
import shutil
from pathlib import Path

from support.checkpoints import edit_json

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(folder, model, seed=0, save_embedding_layers=False, **config):
    """Returns the folders of the adapter and of the merged model."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS, **config})
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=save_embedding_layers)
    adapted.merge_and_unload().save_pretrained(folder / "merged")
    return str(folder / "adapter"), str(folder / "merged")


def write_adapter(folder, model, targets):
    """As `save_adapter`, from the file alone, for a model that PEFT can't load here."""
    import torch
    from safetensors.torch import save_file

    from support import native

    torch.manual_seed(0)
    factors = {}

    def merge(tensors):
        for name in [name for name in tensors if re.search(rf"({targets})\.weight$", name)]:
            rows, columns = tensors[name].shape
            a, b = torch.randn(4, columns) / 10, torch.randn(rows, 4) / 10
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors.update({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})
            tensors[name] = tensors[name] + 1.5 * b @ a
        return tensors

    merged = native.variant(folder / "merged", model, merge)
    (folder / "adapter").mkdir()
    save_file(factors, folder / "adapter/adapter_model.safetensors")
    leaves = sorted({name.split(".")[-3] for name in factors})
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": leaves}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config))
    return str(folder / "adapter"), merged


def variant(source, folder, tensors=None, **config):
    """A copy of an adapter, with `tensors` applied to its dict of tensors and its config edited."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    if tensors:
        name = "adapter_model.safetensors"
        save_file(tensors(load_file(Path(source, name))), Path(folder, name))
    return edit_json(folder, "adapter_config.json", **config)


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): value for key, value in tensors.items()}


def requests_for(adapters):
    """In a child: a LoRARequest for each folder, or None for None."""
    from vllm.lora.request import LoRARequest

    ids = {folder: index for index, folder in enumerate(dict.fromkeys(adapters), 1)}
    return [folder and LoRARequest(f"n{ids[folder]}", ids[folder], folder) for folder in adapters]
