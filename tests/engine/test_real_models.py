"""Real weights against transformers."""

import pytest
import torch

from support.engines import GPT2, SMOLLM, complete, generate_each, make_llm, outcome
from support.process import fresh
from support.reference import assert_matches, load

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


def run_all(cases, prompt):
    rows = []
    record = [lambda tokens, logits: rows.append(logits.float().tolist()) or logits]
    llm = make_llm(SMOLLM, dtype="auto")
    [completion] = complete(llm, [prompt], max_tokens=24, logits_processors=record)
    return {**generate_each(cases), "logits": (completion, torch.tensor(rows))}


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
    return fresh(run_all, cases, *prompts_for(SMOLLM, [20]))


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_float32_gives_transformers_tokens_and_log_probabilities(results, model):
    assert [len(c.tokens) for c in outcome(results[model, "float32"])] == [12] * 5
    assert_matches(model, results[model, "float32"])


def test_the_default_dtype_works(results):
    # SmolLM2 is stored in bfloat16, whose logits near 20 are 0.125 apart; GPT-2 in float32.
    assert_matches(SMOLLM, results[SMOLLM, "auto"], greedy=False, tolerance=0.6)
    assert_matches(GPT2, results[GPT2, "auto"])


@torch.no_grad()
def test_in_bfloat16_the_logits_are_as_exact_as_those_of_transformers(results):
    from transformers import AutoModelForCausalLM

    completion, ours = results["logits"]
    tokens = torch.tensor([completion.prompt + completion.tokens[:-1]])
    narrow = AutoModelForCausalLM.from_pretrained(SMOLLM, torch_dtype=torch.bfloat16)
    exact, theirs = (model(tokens).logits[0, -len(ours) :] for model in (load(SMOLLM), narrow))
    ratio = (ours - exact).norm() / (theirs - exact).norm()
    print(f"Logit error, over that of transformers in bfloat16: {ratio:.2f}")
    assert ratio <= 1.2
