"""Quantise a model to 4-bit GPTQ. Run this in a Python that has GPTQModel: MODEL FOLDER."""

import os
import sys
from pydoc_data.topics import topics
from unittest import mock

from transformers import AutoTokenizer

if __name__ == "__main__":
    source, folder = sys.argv[1], os.path.abspath(sys.argv[2])
    source = os.path.abspath(source) if os.path.isdir(source) else source
    os.chdir(os.path.dirname(folder))  # it leaves its logs where it runs
    # GPTQModel won't start on fewer than three cores.
    with mock.patch("os.cpu_count", return_value=max(os.cpu_count() or 0, 4)):
        from gptqmodel import GPTQModel, QuantizeConfig

        # Groups of 32 have the size of Q4_0. benchmarks/quantised.py scores the other topics.
        config = QuantizeConfig(bits=4, group_size=32, desc_act=False, offload_to_disk=False)
        texts = [topics[name] for name in sorted(topics)[::2]]
        samples = AutoTokenizer.from_pretrained(source)(texts, truncation=True, max_length=256)
        model = GPTQModel.load(source, config, dtype="float32")
        model.quantize(
            [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples.input_ids]
        )
        model.save(folder)
