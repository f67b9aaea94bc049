"""Tiny checkpoints of transformers 5, and its verdicts, in an environment of its own.

There it runs on a torch that it supports, without vllm_hijack. vLLM gets it beside its own torch.
"""

import traceback
from pathlib import Path

from support import causal_lms, reference
from support.checkpoints import save_random
from support.engines import Failure
from support.process import fresh

RELEASE = "5.27"
_SMALL = {
    64: "moe_latent_size adapter_in_dim adapter_out_dim adapter_input_size",
    32: "shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "dense_intermediate_size prefix_dense_intermediate_size expert_intermediate_size",
    16: "global_head_dim swa_head_dim index_head_dim indexer_head_dim o_lora_rank "
    "index_n_heads indexer_n_heads",
    8: "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input "
    "index_topk indexer_budget",
    4: "linear_num_value_heads linear_num_heads swa_num_attention_heads",
    2: "linear_num_key_heads swa_num_key_value_heads o_groups top_k_experts num_experts_per_token",
}
#: What a model type needs besides, over `causal_lms.SETTINGS`. `...` omits a key.
SETTINGS = {
    "bailing_hybrid": {"num_expert_group": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_theta": 500.0, "mrope_section": [3, 3, 2]}},
        "head_dim": ...,
    },
    "dbrx": {"rope_parameters": {"rope_theta": 500.0}},  # as in `attn_config`, which 5 ignores
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
    },
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 24},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "kv_sharing_modes": ...,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
    },
    **{name: {"unpadded_vocab_size": 250} for name in ("inkling2_text", "inkling2_loop_text")},
    "kolibri1_1": {"kv_source_layers": ..., "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "youtu": {"pad_token_id": None},  # transformers zeroes that row after it has loaded it
    "zaya": {"num_experts_per_tok": 1},
}


def small_settings(default):
    """As for transformers 4, but with one layer of each kind that the default config has."""
    from transformers import PretrainedConfig

    known = vars(default)
    small = {key: n for n, keys in _SMALL.items() for key in keys.split() if key in known}
    if "kv_lora_rank" in known:
        small.update(num_key_value_heads=4, head_dim=...)
    count = getattr(default, "num_hidden_layers", 0)
    lists = {k: v for k, v in known.items() if isinstance(v, list) and len(v) == count > 2}
    kinds = list(zip(*(own for key, own in lists.items() if key.endswith("_types"))))
    if kinds:
        firsts = sorted(map(kinds.index, set(kinds)))
        firsts *= 2 if len(firsts) == 1 else 1
        small.update({key: [own[n] for n in firsts] for key, own in lists.items()})
        small["num_hidden_layers"] = len(firsts)
    if "is_decoder" in known:
        small["is_decoder"] = True
    small = {**causal_lms.small_settings(default), **small}
    for key, part in known.items():
        if isinstance(part, PretrainedConfig):
            small[key] = {**small_settings(part), "model_type": part.model_type}
    for table in (causal_lms.SETTINGS, SETTINGS):
        small.update(table.get(default.model_type, {}))
    return {key: value for key, value in small.items() if value is not ...}


def in_judge(function, *args, **options):
    from support.installs import current_python

    return fresh(function, *args, python=current_python(), **options)


def beside_vllm(function, *args, path=(), **options):
    from support.installs import other_transformers

    return fresh(function, *args, path=[other_transformers(RELEASE), *path], **options)


def save_each(root, cases):
    """`cases` maps a name to a model type and its settings. One that fails gives its traceback."""
    import torch
    import transformers

    made = {}
    for name, (model_type, settings) in cases.items():
        try:
            folder = Path(root, name.replace(" ", "_"))
            if "text_config" in settings:
                made[name] = _save_multimodal(folder, model_type, **settings)
                continue
            if transformers.__version__ < "5":
                made[name] = causal_lms.save_causal_lm(folder, model_type, **settings)
                continue
            with torch.device("meta"):
                _check_is_small(model_type, settings)
            made[name] = causal_lms.save_causal_lm(
                folder, model_type, 0, small_settings, **settings
            )
        except Exception as error:
            made[name] = Failure(type(error).__name__, str(error), traceback.format_exc(), "")
    return made


def _save_multimodal(folder, model_type, text_config, **settings):
    """With its towers. `text_config` is the model type of its language model."""
    from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

    text = {**small_settings(CONFIG_MAPPING[text_config]()), "model_type": text_config}
    kind = CONFIG_MAPPING[model_type]
    small = small_settings(kind(vision_config={}) if kind().vision_config is None else kind())
    small["vision_config"].update(settings.pop("vision_config", {}))
    config = kind(**{**small, "text_config": text, **settings})
    return save_random(folder, AutoModelForImageTextToText.from_config(config))


def _check_is_small(model_type, settings):
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    outer = transformers.CONFIG_MAPPING[model_type]
    config = kind.config_class if outer.sub_configs else outer
    model = kind(config(**{**small_settings(config()), **settings}))
    name, largest = max(model.named_parameters(), key=lambda own: own[1].numel())
    assert model.num_parameters() < 1 << 25, f"{name} is {list(largest.shape)}"


def _model_in(folder):
    import transformers

    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    if not name.endswith("ForConditionalGeneration"):
        return reference.masked(folder)
    return getattr(transformers, name).from_pretrained(folder, attn_implementation="eager").eval()


def faults(cases):
    """For each folder, its completions and `assert_matches`' options: what is wrong, or None."""
    found = {}
    for name, (folder, completions, options) in cases.items():
        try:
            reference.assert_matches(_model_in(folder), completions, **options)
            found[name] = None
        except Exception as error:
            found[name] = Failure(type(error).__name__, str(error), traceback.format_exc(), "")
    return found
