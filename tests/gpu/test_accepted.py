"""Our checks take the multimodal and embedding models that stock vLLM serves."""

import pytest

from support import period_models
from support.engines import Failure, attempt, completions, outcome, prompts_of, sampling
from support.on_gpu import decode_cost, gpu_llm, on_and_off, selected
from support.process import fresh
from support.releases import since
from support.vision import IMAGE, picture

[TEXT] = [[token % 200 + 3 for token in prompt] for prompt in prompts_of(9)]
#: By name, the first release on which stock runs it.
SEEING = dict.fromkeys(("llava", "llava siglip", "llava_next", "paligemma"), "0.6.2")
SEEING.update(qwen2_vl="0.6.3", pixtral="0.6.4")
EMBEDDING = dict.fromkeys(("headless embedder", "classifier"), "0.6.4")
EMBEDDING.update({"mistral embedder": "0.6.2", "bert": "0.6.4", "roberta": "0.6.4"})
SEEING, EMBEDDING = ([k for k, v in own.items() if since(v)] for own in (SEEING, EMBEDDING))
SIZES = {"dtype": "float16", "max_model_len": 256, "max_num_batched_tokens": 256}


def see(name, folder):
    llm, slot = gpu_llm(folder, **SIZES), [254, IMAGE, 255]
    requests = [{"prompt_token_ids": TEXT}, {"prompt_token_ids": [*TEXT, IMAGE, 5]}]
    if name != "pixtral":  # whose processor would need a tokenizer of its own
        image = {"multi_modal_data": {"image": picture(0)}}
        ids = [5, *slot, *TEXT]  # before a BOS token, stock 0.6.6 would put another
        prompt = {"prompt": "w5"} if name == "paligemma" else {"prompt_token_ids": ids}
        requests.append({**prompt, **image})
    answers = [
        completions(llm.generate(own, sampling(max_tokens=3), use_tqdm=False)) for own in requests
    ]
    return answers, decode_cost(llm.llm_engine, 1, 2)


def embed(name, folder):
    task = {"task": "embedding"} if name == "headless embedder" else {}
    llm = gpu_llm(folder, **SIZES, **task)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts_of(1, 9, 40)]
    return [result.outputs.embedding for result in llm.encode(inputs, use_tqdm=False)]


def run_all(folders, names):
    return {name: attempt(see if name in SEEING else embed, name, folders[name]) for name in names}


@pytest.fixture(scope="module")
def site(transformers_site):
    return [transformers_site(period_models.TRANSFORMERS)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, site):
    return fresh(period_models.save_all, tmp_path_factory.mktemp("period"), path=site)


@pytest.fixture(scope="module")
def results(request, folders, site):
    return on_and_off(run_all, folders, selected(request, SEEING + EMBEDDING), path=site)


def both(results, run):
    if since("0.6.5") and run in _TOO_PLAIN and isinstance(results[1][run], Failure):
        pytest.skip("stock vLLM of this release can't run this checkpoint")
    return [outcome(side[run]) for side in results]


#: Later releases ask for more of their files.
_TOO_PLAIN = ("paligemma", "pixtral", "headless embedder", "mistral embedder")


@pytest.mark.parametrize("run", SEEING)
def test_a_model_that_sees_answers_as_in_stock_at_no_more_cost(results, run):
    (ours, cost), (theirs, stocks) = both(results, run)
    assert ours == theirs
    assert all(cost[kind] <= stocks[kind] for kind in stocks), (cost, stocks)


@pytest.mark.parametrize("run", EMBEDDING)
def test_an_embedder_answers_as_in_stock(results, run):
    ours, theirs = both(results, run)
    assert len(ours) == 3
    assert ours == theirs
