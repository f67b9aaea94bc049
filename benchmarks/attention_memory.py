"""Peak memory of generation, above that of the idle engine, with long and with mixed sequences.

The model is one random layer with SmolLM2-135M's heads, so that attention is most of what shows.
Linux only.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HEADS, KV_HEADS, HEAD_SIZE = 9, 3, 64
LOADS = {
    "1 x 2,000": [2000],
    "1 x 4,000": [4000],
    "1 x 8,000": [8000],
    "1 x 8,000 and 255 x 16": [8000] + [16] * 255,
}


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(lengths: list[int]) -> float:
    from transformers import LlamaConfig

    import vllm_hijack  # noqa: F401

    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(
            architectures=["LlamaForCausalLM"],
            vocab_size=256,
            hidden_size=HEADS * HEAD_SIZE,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            max_position_embeddings=8192,
        ).save_pretrained(folder)
        llm = LLM(folder, dtype="float32", load_format="dummy", skip_tokenizer_init=True)
    settings = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, detokenize=False)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    idle = mebibytes("VmRSS")
    llm.generate([{"prompt_token_ids": [7] * n} for n in lengths], settings, use_tqdm=False)
    return mebibytes("VmHWM") - idle


def main() -> None:
    if len(sys.argv) > 1:
        print(measure(LOADS[sys.argv[1]]))
        return
    print("| Sequences x tokens | Peak, MiB | Scores or padded keys and values alone, MiB |")
    print("|---|---|---|")
    for name, lengths in LOADS.items():
        command = [sys.executable, __file__, name]
        quiet = {**os.environ, "VLLM_NO_USAGE_STATS": "1"}
        output = subprocess.run(command, env=quiet, capture_output=True, text=True, check=True)
        scores = HEADS * max(lengths) ** 2
        padded = 2 * KV_HEADS * HEAD_SIZE * max(lengths) * len(lengths)
        print(
            f"| {name} | {float(output.stdout.split()[-1]):.0f} | {max(scores, padded) * 4 >> 20} |"
        )


if __name__ == "__main__":
    main()
