"""Judge vLLM's output by transformers, in a process where the layer has patched nothing."""

import sys
from functools import lru_cache

from support.engines import outcome

TOLERANCE = 2e-3


@lru_cache(maxsize=2)
def load(model):
    from transformers import AutoModelForCausalLM

    assert "vllm" not in sys.modules
    return AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager").float().eval()


def masked(folder):
    """transformers' model, given a mask as `generate` gives one. Moshi is not causal without."""
    model = load(folder)
    return lambda ids, **more: model(ids, attention_mask=ids.new_ones(ids.shape), **more)


def logprobs(model, tokens):
    """For each of `tokens`, the log-probabilities of the token after it."""
    import torch

    model = load(model) if isinstance(model, str) else model
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)


def assert_matches(model, result, greedy=True, tolerance=TOLERANCE):
    """Each token is transformers' greedy choice there, and the log-probabilities agree."""
    assert outcome(result)
    for completion in result:
        assert len(completion.tokens) == len(completion.logprobs) > 0
        table = logprobs(model, completion.prompt + completion.tokens[:-1])
        table = table[len(completion.prompt) - 1 :]
        if greedy:
            assert completion.tokens == table.argmax(-1).tolist()
        assert worst_error(table, completion.logprobs) < tolerance


def worst_error(table, steps):
    import torch

    errors = [abs(row[t] - value) for row, step in zip(table, steps) for t, value in step.items()]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN
