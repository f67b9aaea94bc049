"""Tiny random checkpoints, made by transformers."""

import copy
import json
from pathlib import Path
from unittest import mock

VOCABULARY = 256
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_tiny(folder, model_type, seed=0, **settings):
    """Save a checkpoint with no tokenizer. A setting of `...` leaves that key out."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    settings = {key: value for key, value in {**_SMALL, **settings}.items() if value is not ...}
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))  # it edits nested dicts
    torch.manual_seed(seed)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    # StableLM's own initialiser trips over its norms of query and key, which have no bias.
    with mock.patch("transformers.StableLmPreTrainedModel._init_weights"):
        return save_random(folder, auto.from_config(config, attn_implementation="eager"))


def save_random(folder, model):
    import torch

    # With transformers' small weights, unit norms and zero biases, wrong attention still passes.
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            if parameter.dim() > 1 and parameter.std() > 0:
                parameter.normal_(0, 0.1)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return str(folder)


def edit_json(folder, file="config.json", **changes):
    """Change keys of a checkpoint's file. A value of `...` deletes the key."""
    path = Path(folder, file)
    data = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in data.items() if value is not ...}))
    return str(folder)
