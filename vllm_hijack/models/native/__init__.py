"""Model classes that vLLM lacks, built from its layers."""

#: By architecture: the class, as `module:name`.
ARCHITECTURES: dict[str, str] = {
    "Gemma3ForCausalLM": f"{__name__}.gemma3:Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration": f"{__name__}.gemma3:Gemma3ForConditionalGeneration",
    "Qwen3ForCausalLM": f"{__name__}.qwen3:Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM": f"{__name__}.qwen3_moe:Qwen3MoeForCausalLM",
    **{
        f"{family}For{task}": f"{__name__}.qwen3_5:{family}ForCausalLM"
        for family in ("Qwen3_5", "Qwen3_5Moe")
        for task in ("CausalLM", "ConditionalGeneration")
    },
}

#: By transformers' name: the activations that the blocks compute.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **{name: name for name in ("gelu", "relu", "relu2")},
}
#: By layout: a layer's norms, in the order in which they run.
NORMS = {
    "before": ("input_layernorm", "post_attention_layernorm"),
    "after": ("post_attention_layernorm", "post_feedforward_layernorm"),
    "around": (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
    "parallel": ("input_layernorm",),
}
