"""Kept for vllm_hijack. Planning imports this file, so it imports no vLLM."""

MODELS = {"CohereForCausalLM": "kept_pack.model:KeptForCausalLM"}
