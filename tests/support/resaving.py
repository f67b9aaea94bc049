"""Copies of a checkpoint, as another tool would have saved it."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_json


def resave(source, folder, *changes, **settings):
    """Copy a checkpoint. Each of `changes` edits its dict of tensors, `settings` its config."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(Path(source, "model.safetensors"))
    for change in changes:
        change(tensors)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return edit_json(folder, **settings)


def without(name):
    return lambda tensors: tensors.pop(name)


def with_random(name, *shape):
    generator = torch.Generator().manual_seed(0)
    return lambda tensors: tensors.update({name: 0.1 * torch.randn(shape, generator=generator)})


def stacked_experts(tensors):
    """Experts as transformers 5 holds them."""
    pattern = re.compile(r"(.+\.experts)\.\d+\.(w2|down_proj)\.weight")
    found = [match for match in map(pattern.fullmatch, tensors) if match]
    for owner, down in {match.groups() for match in found}:
        count = sum(match[1] == owner for match in found)
        gate, up, down = (
            torch.stack([tensors.pop(f"{owner}.{index}.{part}.weight") for index in range(count)])
            for part in (("w1", "w3", "w2") if down == "w2" else ("gate_proj", "up_proj", down))
        )
        tensors[f"{owner}.gate_up_proj"] = torch.cat((gate, up), 1)
        tensors[f"{owner}.down_proj"] = down
    for name in list(tensors):
        tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())
