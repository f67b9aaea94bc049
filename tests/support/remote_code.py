"""A checkpoint with code of its own: Llama, with the embeddings scaled by a number in that code."""

import shutil
from pathlib import Path

from support.checkpoints import edit_json

_FILES = {
    "configuration_acme.py": """
import os, pathlib
from transformers import LlamaConfig
pathlib.Path(os.environ["HF_MODULES_CACHE"], "ran-{mark}").touch()

class AcmeConfig(LlamaConfig):
    model_type = "acme"
""",
    "constants.py": "SCALE = {scale}",
    "modeling_acme.py": """
from transformers import LlamaForCausalLM
from .configuration_acme import AcmeConfig
from .constants import SCALE

class AcmeForCausalLM(LlamaForCausalLM):
    config_class = AcmeConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda module, ids, output: output * SCALE)
""",
}
AUTO_MAP = {
    "AutoConfig": "configuration_acme.AcmeConfig",
    "AutoModelForCausalLM": "modeling_acme.AcmeForCausalLM",
}


def with_code(llama, folder, scale=2, mark="trusted", **config):
    shutil.copytree(llama, folder)
    for name, source in _FILES.items():
        Path(folder, name).write_text(source.format(scale=scale, mark=mark))
    defaults = {"model_type": "acme", "architectures": ["AcmeForCausalLM"], "auto_map": AUTO_MAP}
    return edit_json(folder, **{**defaults, **config})


def reference_for(llama, scale):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(llama, attn_implementation="eager")
    model.model.embed_tokens.weight.data *= scale
    return model
