"""Real weights against transformers."""

import pytest

from support.engines import GPT2, SMOLLM, generate_each, outcome
from support.process import fresh
from support.reference import assert_matches

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the "
    "weather in a book that nobody read. One winter the supply boat did not come, and he began to "
    "count what was left: eleven tins of fish, a sack of flour, and oil for nineteen nights. "
    "On the twentieth night he broke up the chairs, and after the chairs he started on the"
)


def prompts_for(model, lengths):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model)(TEXT).input_ids
    assert len(tokens) >= max(lengths)
    return [tokens[:length] for length in lengths]


@pytest.fixture(scope="module")
def results():
    cases = {}
    for model in (SMOLLM, GPT2):
        cases[model, "float32"] = {
            "model": model,
            "prompts": prompts_for(model, [1, 5, 16, 17, 70]),
        }
        cases[model, "auto"] = {
            "model": model,
            "prompts": prompts_for(model, [20]),
            "dtype": "auto",
        }
    return fresh(generate_each, cases)


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_float32_gives_transformers_tokens_and_log_probabilities(results, model):
    assert [len(c.tokens) for c in outcome(results[model, "float32"])] == [12] * 5
    assert_matches(model, results[model, "float32"])


def test_the_default_dtype_works(results):
    # SmolLM2 is stored in bfloat16, whose logits near 20 are 0.125 apart; GPT-2 in float32.
    assert_matches(SMOLLM, results[SMOLLM, "auto"], greedy=False, tolerance=0.6)
    assert_matches(GPT2, results[GPT2, "auto"])
