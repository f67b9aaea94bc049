"""The families that the Triton profiles are tested with, and engines on them."""

from support import quantisers
from support.adapters import requests_for, save_adapter
from support.causal_lms import save_causal_lm
from support.checkpoints import save_tiny
from support.engines import PROMPTS, completions, make_llm, sampling
from support.native import GEMMA3, QWEN3, save

FAMILIES = ("llama", "qwen3", "gemma3", "mixtral", "gpt_oss", "ministral")
QUANTISED = {"llama": "gptq-4-act-order", "mixtral": "fp8-block", "gpt_oss": "gpt-oss"}


def save_families(root):
    made = {
        "llama": save_tiny(root / "llama", "llama"),
        "qwen3": save(root / "qwen3", QWEN3),
        "gemma3": save(root / "gemma3", GEMMA3, num_hidden_layers=2),
        "mixtral": save_tiny(root / "mixtral", "mixtral", num_local_experts=3),
        **{name: save_causal_lm(root / name, name) for name in ("gpt_oss", "ministral")},
    }
    one = {"num_hidden_layers": 1, "num_key_value_heads": 1, "max_position_embeddings": 1024}
    made["long"] = save_tiny(root / "long", "llama", **one)
    for seed in (0, 1):
        made["adapter", seed] = save_adapter(root / f"adapter{seed}", made["long"], seed)
    for name, form in QUANTISED.items():
        own = root / f"quantised {name}"
        made[name, "quantised"], made[name, "meant"] = quantisers.save(own, made[name], form)
    return made


def mixed_adapters(folders, **arguments):
    """Two adapters and none in one batch, and then in another order, which a graph must follow."""
    sizes = {"max_model_len": 64, "max_num_seqs": 4, "num_gpu_blocks_override": 24}
    llm = make_llm(folders["long"], enable_lora=True, max_loras=2, **sizes, **arguments)
    pairs = [folders["adapter", 0], (None, folders["long"]), folders["adapter", 1]]
    loras, judged = requests_for([adapter for adapter, _ in pairs]), []
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS[1:4]]
    for order in ((0, 1, 2), (2, 2, 0)):
        chosen = [loras[index] for index in order]
        results = llm.generate(prompts, sampling(max_tokens=3), lora_request=chosen, use_tqdm=False)
        judged += zip((pairs[index][1] for index in order), completions(results))
    return judged
