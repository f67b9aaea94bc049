"""Each engine, as a function from prompts and a number of new tokens to its rates."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

Prompts = list[list[int]]
Contender = Callable[..., dict[str, Any]]


def _rates(prompts: Prompts, tokens: Prompts, start: float, first: float) -> dict[str, Any]:
    decoded = sum(len(own) - 1 for own in tokens)
    return {
        "prefill_tokens_per_second": sum(map(len, prompts)) / (first - start),
        "decode_tokens_per_second": decoded / (time.time() - first),
        "tokens": tokens,
    }


def layer(model: str, route: str = "") -> Contender:
    os.environ.update(VLLM_HIJACK_ROUTE=route, VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR")
    from vllm_hijack.runtime.bench import measure

    from vllm import LLM

    return partial(measure, LLM(model))


def transformers(model: str, dtype: str) -> Contender:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, torch_dtype=getattr(torch, dtype))

    def generate(prompts: Prompts, new: int) -> dict[str, Any]:
        ids, times = torch.tensor(prompts), [time.time()]

        def note_the_time(*_: Any) -> bool:
            times.append(time.time())
            return False

        output = loaded.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=new,
            eos_token_id=None,
            stopping_criteria=[note_the_time],
        )
        return _rates(prompts, output[:, ids.shape[1] :].tolist(), *times[:2])

    return generate


def llama_cpp(path: str, flash_attention: str) -> Contender:
    """Through its C interface, which batches sequences and adds next to no Python."""
    import llama_cpp as llama
    import numpy as np

    quiet = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(quiet, None)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    contexts: dict[tuple[int, int], Any] = {}

    def context_for(sequences: int, length: int) -> Any:
        if (sequences, length) not in contexts:
            settings = llama.llama_context_default_params()
            settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
            settings.n_ctx = settings.n_batch = sequences * (length + 128)
            settings.n_seq_max, settings.flash_attn_type = sequences, int(flash_attention == "on")
            contexts[sequences, length] = llama.llama_init_from_model(model, settings)
        return contexts[sequences, length]

    def step(context: Any, batch: Any, pieces: Prompts, start: int) -> Iterator[int]:
        batch.n_tokens, ends = 0, []
        for sequence, piece in enumerate(pieces):
            for position, token in enumerate(piece, start):
                i = batch.n_tokens
                batch.token[i], batch.pos[i], batch.logits[i] = token, position, False
                batch.n_seq_id[i], batch.seq_id[i][0], batch.n_tokens = 1, sequence, i + 1
            batch.logits[i] = True
            ends.append(i)
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        for end in ends:
            logits = llama.llama_get_logits_ith(context, end)
            yield int(np.ctypeslib.as_array(logits, (vocabulary,)).argmax())

    def generate(prompts: Prompts, new: int) -> dict[str, Any]:
        length = len(prompts[0])
        context = context_for(len(prompts), length)
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        batch = llama.llama_batch_init(len(prompts) * length, 0, 1)
        start = time.time()
        tokens = [[token] for token in step(context, batch, prompts, 0)]
        first = time.time()
        for position in range(length, length + new - 1):
            for own, token in zip(tokens, step(context, batch, [t[-1:] for t in tokens], position)):
                own.append(token)
        rates = _rates(prompts, tokens, start, first)
        llama.llama_batch_free(batch)
        return rates

    generate.log = quiet  # type: ignore[attr-defined]  # the library keeps only its address
    return generate
