"""The start as a whole: the order of patches, and the facts that it finds."""

import shutil

import pytest

from support.checkpoints import edit_json
from support.engines import attempt, complete, generate, make_llm, outcome
from support.installs import add_pack
from support.process import fresh, report
from support.reference import assert_matches
from support.skipping import skip_patches

# Its ids sort before and after those of the built-in patches of the same targets.
PACK = """
seen = []

@patch("acme.backend", "vllm.attention.selector.get_attn_backend", expect="(...)", required=True)
def backend(wrapped, instance, args, kwargs):
    "Watch which backend is chosen."
    seen.append(wrapped(*args, **kwargs).__name__)
    return wrapped(*args, **kwargs)

@patch("acme.config", "vllm.transformers_utils.config.get_config", how="decorate", expect="(...)")
def config(original):
    "Watch the config as it is read."
    def get_config(*args, **kwargs):
        read = original(*args, **kwargs)
        seen.append(getattr(read, "head_dim", None))
        return read
    return get_config
"""
WORKER = """
from vllm.worker.worker import Worker
from vllm_hijack.core.facts import facts_of

class Telling(Worker):
    def facts(self):
        own = facts_of(self.model_config)
        return own.download_dir, own.choice, own.backend, own.limits
"""


def through_the_pack(model):
    import acme

    return generate(model), set(acme.seen)


def facts_in_each_process(model):
    from vllm_hijack.core.facts import facts_of

    llm = make_llm(model, tensor_parallel_size=2, download_dir="downloads")
    config = llm.llm_engine.model_config
    strays = [name for own in (config, config.hf_config) for name in vars(own) if "hijack" in name]
    answers = llm.llm_engine.model_executor._run_workers("facts")
    return answers, facts_of(config).choice.kind, strays, complete(llm)


def run_all(mistral, backend, newer):
    results = {
        "pack": attempt(through_the_pack, mistral),
        "facts": attempt(facts_in_each_process, backend),
    }
    skip_patches("config.normalise")
    return {**results, "newer": attempt(generate, newer)}


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    site = add_pack(tmp_path_factory.mktemp("site"), "acme", PACK)
    (site / "telling.py").write_text(WORKER)
    (site / "mine.toml").write_text('extends = "cpu"\ndevice.worker = "telling.Telling"')
    keys = {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 50}}
    newer = edit_json(shutil.copytree(tiny("llama", rope_theta=50), site / "newer"), **keys)
    # A spawned worker has only what was pickled for it.
    env = {"VLLM_HIJACK_PROFILE": site / "mine.toml", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    return fresh(run_all, tiny("mistral"), tiny("bitnet"), newer, env=env, path=[site])


def test_a_packs_patches_stand_outside_the_built_in_ones(results, tiny):
    completions, seen = outcome(results["pack"])
    assert_matches(tiny("mistral"), completions)
    assert seen in ({"CpuBackend", 16}, {"PortableBackend", 16})  # the checkpoint has no head_dim


def test_every_worker_has_the_drivers_facts(results, tiny):
    (driver, worker), kind, strays, completions = outcome(results["facts"])
    assert driver == worker
    download_dir, _, backend, limits = worker
    assert (download_dir, kind, limits.vocabulary) == ("downloads", "transformers", 256)
    assert (len(backend.layers), bool(backend.splits)) == (2, True)
    assert strays == ["hijack_facts"]
    assert_matches(tiny("bitnet"), completions)


def test_a_step_acts_though_another_of_its_stage_is_skipped(results, tiny):
    assert_matches(tiny("llama", rope_theta=50), results["newer"])


def test_the_plan_says_what_a_skip_turns_off():
    planned = {p["id"]: p for p in report("plan", "--skip", "attention.layer_windows")["patches"]}
    cause = "requires attention.layer_windows, which is off: skipped by VLLM_HIJACK_SKIP"
    assert planned["attention.no_model_window"]["reason"] == cause
    assert planned["attention.gemma2_context"]["selected"] is False


def test_kernels_that_cannot_run_are_not_shown_as_applied():
    planned = report("plan", "cpu_", env={"VLLM_HIJACK_ISA": "none"})["patches"]
    assert len(planned) > 8
    assert {p["reason"] for p in planned} == {"the CPU kernels can't run: VLLM_HIJACK_ISA is none"}
