"""lm-eval, unmodified, scores a model on vLLM as it does on transformers."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.process import run
from support.server import KEY, save_chat_model, serving

pytestmark = pytest.mark.skipif(not find_spec("lm_eval"), reason="scripts/test-embedders runs it")

ROWS = [
    {"text": f"The sum of {a} and {b} is", "choices": [str(a + b), "not known", "a cat"], "gold": 0}
    for a, b in [(1, 2), (30, 4), (500, 66), (7, 7), (12, 900), (8, 0)]
]
#: Each kind of request that lm-eval makes.
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "gold"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
    "generate_until": {
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """`evaluate(kind, arguments)` gives the scores, and each request's answer, by task."""
    root = tmp_path_factory.mktemp("tasks")
    (root / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(root / "rows.jsonl")}}
    for name, own in TASKS.items():
        task = {"task": name, "output_type": name, "test_split": "train", "doc_to_text": "text"}
        (root / f"{name}.yaml").write_text(json.dumps({**task, **data, **own}))
    quiet = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), 1)

    def evaluate(kind, arguments, **env):
        out = root / kind
        run(
            *(sys.executable, "-m", "lm_eval", "--model", kind, "--model_args", arguments),
            *("--tasks", ",".join(str(root / f"{name}.yaml") for name in TASKS)),
            *("--log_samples", "--output_path", out, "--device", "cpu"),
            env={**quiet, "HF_HOME": root / "cache", **env},
        )
        scores = json.loads(next(out.rglob("results_*")).read_text())["results"]
        files = {name: next(out.rglob(f"samples_{name}_*")) for name in TASKS}
        return scores, {name: answers_in(file) for name, file in files.items()}

    return evaluate


def answers_in(file):
    rows = map(json.loads, Path(file).read_text().splitlines())
    return [own for row in rows for own in row["filtered_resps"]]


@pytest.fixture(scope="module")
def wanted(evaluate, model):
    return evaluate("hf", f"pretrained={model},dtype=float32")


def assert_same(found, wanted):
    for name in TASKS:
        scores = {key: own for key, own in wanted[0][name].items() if isinstance(own, float)}
        assert {key: found[0][name][key] for key in scores} == pytest.approx(scores, rel=1e-3)
    assert found[1]["generate_until"] == wanted[1]["generate_until"]
    choices, others = (
        [float(own[0]) for own in one[1]["multiple_choice"]] for one in (found, wanted)
    )
    assert len(choices) == 3 * len(ROWS)
    assert choices == pytest.approx(others, abs=2e-3)


def test_its_vllm_model(evaluate, model, wanted):
    arguments = f"pretrained={model},dtype=float32"
    assert_same(evaluate("vllm", arguments, VLLM_HIJACK_PROFILE="cpu"), wanted)


def test_its_local_completions_model(evaluate, model, wanted, tmp_path):
    with serving(model, tmp_path) as server:
        arguments = f"model=m,tokenizer={model},base_url={server.url}/v1/completions,max_length=512"
        assert_same(evaluate("local-completions", arguments, OPENAI_API_KEY=KEY), wanted)
