"""Model classes that vLLM lacks, built from its layers."""

#: By architecture: the class, as `module:name`.
ARCHITECTURES: dict[str, str] = {
    "Gemma3ForCausalLM": f"{__name__}.gemma3:Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration": f"{__name__}.gemma3:Gemma3ForConditionalGeneration",
    "Qwen3ForCausalLM": f"{__name__}.qwen3:Qwen3ForCausalLM",
}
