"""Families from before Llama."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_hijack.families.family import Family

if TYPE_CHECKING:
    from vllm_hijack.models.repairs import Build

_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def _bart_config(config: Any) -> None:
    # vLLM keeps this many caches, and gives one to each layer of either stack.
    # To transformers 5, that key is the encoder's count.
    vars(config).get("attribute_map", {}).pop("num_hidden_layers", None)
    config.num_hidden_layers = max(config.encoder_layers, config.decoder_layers)


def _bloom(build: Build) -> None:
    for mlp in build.modules(".mlp"):
        if hasattr(mlp.gelu_impl, "approximate"):  # a quantiser's own activation stays
            mlp.gelu_impl = type(mlp.gelu_impl)("tanh")


def _falcon(build: Build) -> None:
    hidden, options = build.config.hidden_size, {"bias": build.config.bias, "skip_bias_add": True}
    inner = build.setting("ffn_hidden_size") or 4 * hidden
    for mlp in build.modules(".mlp"):
        mlp.act = build.activation(build.setting("activation", "gelu"), inner)
        if inner != 4 * hidden:
            reduces = mlp.reduce_row_parallel_results
            mlp.dense_h_to_4h = build.column_linear(hidden, inner, **options)
            mlp.dense_4h_to_h = build.row_linear(inner, hidden, reduce_results=reduces, **options)


def _gpt2(build: Build) -> None:
    for layer, attention in build.attention():
        if not build.config.scale_attn_weights:
            attention.scale = 1.0
        if build.config.scale_attn_by_inverse_layer_idx:
            attention.scale /= layer + 1


def _gpt_bigcode(build: Build) -> None:
    for _, attention in () if build.config.scale_attn_weights else build.attention():
        attention.scale = 1.0
    if not build.config.multi_query:
        build.load_heads_apart(".c_attn.", build.config.n_head)


def _mpt(build: Build) -> None:
    for _, attention in build.attention():
        attention.scale = build.config.attn_config["softmax_scale"] or attention.scale
    for norm in build.modules(".norm_1", ".norm_2", ".norm_f"):
        norm.eps = build.setting("layer_norm_epsilon", norm.eps)


FAMILIES = (
    Family(
        "bart",
        normalise=_bart_config,
        ungrouped=True,
        only={"tie_word_embeddings": (True,)},
        repair=lambda build: build.bias_logits("final_logits_bias"),
    ),
    Family("bert roberta", unstored=r"\.position_ids$"),
    Family("bloom", ungrouped=True, repair=_bloom, ties="always"),
    Family("falcon", repair=_falcon, rope_table=True),
    Family(
        "gpt2",
        ungrouped=True,
        asserted={"scale_attn_by_inverse_layer_idx": False, "reorder_and_upcast_attn": False},
        repair=_gpt2,
        ties="always",
    ),
    Family("gpt_bigcode", ungrouped=True, repair=_gpt_bigcode, ties="always"),
    Family("gptj", "gpt_j", ungrouped=True, asserted={"tie_word_embeddings": False}, ties="never"),
    Family(
        "gpt_neox",
        older_keys=_NEOX,
        ungrouped=True,
        rope_table=True,
        older_names={r"^lm_head\.": "embed_out."},
    ),
    Family("gpt_neox_japanese", older_keys=_NEOX),
    Family("jais", ties="always"),
    Family(
        "modernbert-decoder",
        older_keys={"rope_theta": "global_rope_theta"},
        local_theta="rope_theta",
    ),
    Family(
        "mpt",
        only={"attn_config.alibi": (True,), "attn_config.prefix_lm": (False,)},
        asserted={"tie_word_embeddings": True},
        repair=_mpt,
        ties="always",
    ),
    Family("opt", ungrouped=True, ties="always"),
)
