"""A tiny random checkpoint of any causal LM in transformers, and a way to run it on the backend."""

import copy
import logging
from contextlib import contextmanager
from dataclasses import dataclass

from support.checkpoints import VOCABULARY, save_random
from support.engines import PROMPTS, attempt, complete, make_llm

FORCED = {"VLLM_HIJACK_ROUTE": "transformers"}

# Each value goes to whichever of these keys a config has. Windows are shorter than the prompts.
_SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions "
    "max_seq_len max_target_positions context_length",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_inner "
    "intermediate_size_mlp dim_ff",
    64: "hidden_size d_model n_embd emb_dim embedding_size input_embedding_size lru_width "
    "output_embedding_size word_embed_proj_dim attention_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size",
    24: "q_lora_rank",
    16: "head_dim kv_lora_rank qk_nope_head_dim kv_channels dim_head d_head",
    12: "v_head_dim",
    8: "sliding_window window_size attention_window_size qk_rope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_decoder_layers num_key_value_heads num_experts_per_tok moe_k moe_topk eos_token_id",
    1: "n_group topk_group first_k_dense_replace n_shared_experts bos_token_id "
    "decoder_start_token_id",
    0: "pad_token_id",
}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_MHA = {"num_key_value_heads": 4}
_MLA = {**_MHA, "head_dim": ...}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}

#: What a model type needs besides, to be valid or to show its peculiarity. `...` omits a key.
SETTINGS = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere2": _MIXED,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.0, "rope_theta": 500.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
        "num_key_value_heads": ...,
    },
    "deepseek_v2": _MLA,
    "deepseek_v3": _MLA,
    "dots1": {"max_window_layers": 1},
    "exaone4": _MIXED,
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 8},
    "gemma3n_text": {
        **_MIXED,
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.5, 0.0],
        "hidden_size_per_layer_input": 8,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"full_attn_idxs": [1]},
    "llama4_text": {"attention_chunk_size": 8, "no_rope_layers": [1, 0], "floor_scale": 4},
    "longcat_flash": {**_MHA, "head_dim": 8, "num_layers": 1, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 16},
    "mega": {"bidirectional": False},
    "minimax": {"block_size": 16},
    "mllama_text_model": {"cross_attention_layers": [1], "rope_scaling": {"rope_type": "default"}},
    "olmo3": _MIXED,
    "phi4_multimodal": {
        "vision_config": {"hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 32},
        "original_max_position_embeddings": 256,
    },
    "phi4_multimodal_audio": {
        "num_blocks": 1,
        "ext_pw_out_channel": 64,
        "depthwise_separable_out_channel": 64,
        "nemo_conv_channels": 64,
    },
    "prophetnet": {"num_hidden_layers": ...},
    "qwen3": {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
        "num_hidden_layers": ...,
    },
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True},
    "transfo-xl": {"cutoffs": [64], "d_embed": 64, "div_val": 1},
    "vaultgemma": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "xlm": {"causal": True},
    "xlnet": {"max_position_embeddings": ...},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "attention_hidden_size": ...,
        "use_mamba_kernels": False,
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"],
        "attention_hidden_size": ...,
        "kv_channels": ...,
        "mamba_d_state": 8,
        "chunk_size": 16,
    },
}


def small_settings(default):
    """Settings that shrink this config, and the configs nested in it."""
    from transformers import PretrainedConfig

    known = vars(default)
    small = {key: n for n, keys in _SMALL.items() for key in keys.split() if key in known}
    for key, part in known.items():
        if isinstance(part, PretrainedConfig):
            small[key] = {**small_settings(part), "model_type": part.model_type}
    if "add_cross_attention" in known and not default.is_encoder_decoder:
        small["is_decoder"] = True
    small.update(SETTINGS.get(default.model_type, {}))
    return {key: value for key, value in small.items() if value is not ...}


def save_causal_lm(folder, model_type, seed=0, shrink=small_settings, **settings):
    import torch
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    outer = transformers.CONFIG_MAPPING[model_type]
    kind = model_class.config_class if outer.sub_configs else outer
    settings = {**shrink(kind()), **settings}
    config = kind(**copy.deepcopy(settings), attn_implementation="eager")
    torch.manual_seed(seed)
    model = model_class(config)
    for name, buffer in model.named_buffers():
        if name.endswith("bias") and buffer.dim() == 1:  # a router's
            buffer.normal_(0, 0.1)
    save_random(folder, model)
    if outer is not type(config):  # the language model is one part of a larger one
        towers = (
            {} if shrink is small_settings or "decoder" in outer.sub_configs else shrink(outer())
        )
        parts = {**towers, "text_config": config.to_dict()}
        if "decoder" in outer.sub_configs:
            encoders = {"text_encoder": "t5", "audio_encoder": "encodec"}
            parts = {key: {"model_type": kind} for key, kind in encoders.items()}
            parts["decoder"] = config.to_dict()
        outer(**parts, architectures=[model_class.__name__]).save_pretrained(folder)
    return str(folder)


@dataclass
class Run:
    completions: list
    #: Fields of the backend's plan.
    plan: dict
    log: str
    route: str


@contextmanager
def hijack_log():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm.hijack").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("vllm.hijack").removeHandler(handler)


def model_of(llm):
    worker = llm.llm_engine.model_executor.driver_worker
    runner = getattr(worker, "scorer_worker", worker).model_runner
    return getattr(runner, "_base_model_runner", runner).model  # multi-step wraps it


def run_on_backend(model, prompts=PROMPTS, settings=None, **arguments):
    import vllm  # noqa: F401  (it sets up logging)

    with hijack_log() as lines:
        llm = make_llm(model, **{"max_num_seqs": 16, **arguments})
    route = llm.llm_engine.model_config.hijack_facts.choice.kind
    return Run(complete(llm, prompts, **settings or {}), plan_of(llm), "\n".join(lines), route)


def path_of(run):
    """The run's route, or its path if that is the backend."""
    if not run.plan:
        return run.route
    if run.plan["why_not_paged"]:
        return "no cache" if run.plan["way"] == "uncached" else "own cache"
    return "hybrid" if run.plan["mixers"] else "paged"


def all_of_them():
    """transformers' version, and the class of each of its causal LMs by model type."""
    from transformers import __version__
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return __version__, dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def plan_of(llm):
    """The backend's plan as plain data, which a judge can unpickle. None on another route."""
    if not (plan := getattr(model_of(llm), "plan", None)):
        return None
    parts = {"parts": plan.parts._asdict(), "pipeline": plan.pipeline and tuple(plan.pipeline)}
    lists = {key: [own._asdict() for own in getattr(plan, key)] for key in ("layers", "mixers")}
    return {**plan._asdict(), **parts, **lists}


def run_each(cases):
    return {name: attempt(run_on_backend, **arguments) for name, arguments in cases.items()}
