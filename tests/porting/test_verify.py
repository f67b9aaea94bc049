"""`verify` passes what is right, and fails on planted faults."""

import json
import shutil
import textwrap

import pytest

from support.checkpoints import edit_json
from support.engines import SMOLLM
from support.process import TESTS, cli
from support.proving import ALL_PASSED, passed, prover
from vllm_hijack.verify import server

# A Llama class with the fault that the config's `planted` names. transformers ignores that key.
PLANTED = """
from functools import partial
from vllm_hijack.models.native.kit import *

class Planted(DenseForCausalLM):
    @classmethod
    def describe(cls, config, length):
        assume(hasattr(config, "planted"), "a fault is planted")
        right = LayerSpec(rope(config, length, config.rope_theta))
        wrong = LayerSpec(rope(config, length, config.rope_theta * 50))
        return Spec(
            config,
            layers=[right, wrong if config.planted == "theta" else right, right],
            norm=partial(RMSNorm, eps=config.rms_norm_eps),
            activation=gate("silu"),
            attention_scale=head_size(config) ** -0.5,
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
            logit_scale=1.05 if config.planted == "head" else 1,
        )

    def load_weights(self, weights):
        weights, fault = dict(weights), self.config.planted
        q, k = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")
        if fault == "swap":
            weights[q], weights[k] = weights[k], weights[q]
        if fault == "bias":
            weights["model.layers.2.mlp.down_proj.bias"] *= 0
        super().load_weights(weights.items())

    def forward(self, input_ids, positions, kv_caches, attn_metadata, intermediate_tensors=None):
        step, fault = attn_metadata, self.config.planted
        hidden = super().forward(input_ids, positions, kv_caches, step)
        batched = len(step.seq_lens) > 1
        resumed = step.num_prefills and step.seq_lens != step.query_lens
        wrong = {"batch": batched, "prefix": resumed, "nan": True}.get(fault)
        return hidden * (float("nan") if fault == "nan" else 1.1) if wrong else hidden
"""


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pack")
    (folder / "pyproject.toml").write_text('[project.entry-points."vllm_hijack.patches"]\na = "a"')
    (folder / "a.py").write_text('MODELS = {"LlamaForCausalLM": "planted:Planted"}')
    (folder / "planted.py").write_text(textwrap.dedent(PLANTED))
    return folder


@pytest.fixture(scope="module")
def llama(tiny):
    sizes = {"num_hidden_layers": 3, "num_key_value_heads": 4}
    return tiny("llama", attention_bias=True, mlp_bias=True, **sizes)


@pytest.fixture
def planted(llama, tmp_path):
    return lambda fault: edit_json(shutil.copytree(llama, tmp_path / fault), planted=fault)


@pytest.fixture(scope="module")
def prove(pack):
    with prover(pack) as function:
        yield function


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_model_passes(prove, llama, dtype):
    report = prove(llama, dtype=dtype)
    assert passed(report) == ALL_PASSED
    assert (report["route"], report["class"]) == (
        "vllm",
        "vllm.model_executor.models.llama.LlamaForCausalLM",
    )
    assert (report["inputs"], report["first_divergence"]) == ("token ids", None)
    if dtype == "float32":
        assert report["greedy"] == {"agreeing": 24, "of": 24}
        assert 0 < report["logit_error"] < 1e-4
    else:
        assert 0.1 < report["error_ratio"] < 1.2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("theta", "layer 1, in its attention"),
        ("swap", "layer 0, in its attention"),
        ("bias", "layer 2, after its attention"),
        ("head", "in no layer"),
    ],
)
def test_a_planted_fault_is_found_in_its_layer(prove, planted, fault, where, dtype):
    report = prove(planted(fault), dtype=dtype)
    assert passed(report) == {**ALL_PASSED, "logits": False}
    assert report["first_divergence"]["where"].startswith(where)


@pytest.mark.parametrize(("fault", "check"), [("batch", "batching"), ("prefix", "prefix caching")])
def test_a_fault_that_one_prompt_alone_does_not_show(prove, planted, fault, check):
    checks = passed(prove(planted(fault)))
    assert (checks["logits"], checks[check]) == (True, False)


def test_a_nan_fails_and_the_report_stays_json(prove, planted):
    report = prove(planted("nan"))
    assert not any(passed(report).values())
    assert json.loads(json.dumps(report, allow_nan=False))["logit_error"] is None


def test_the_backend_is_named_and_a_refused_prefix_cache_is_skipped(prove, tiny):
    report = prove(tiny("mamba", state_size=8))
    assert (report["route"], passed(report)) == (
        "transformers",
        {**ALL_PASSED, "prefix caching": None},
    )


def test_the_reference_reads_a_newer_config(prove, llama, tmp_path):
    newer = {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    assert passed(prove(edit_json(shutil.copytree(llama, tmp_path / "new"), **newer))) == ALL_PASSED


def test_a_reply_may_differ_only_at_a_near_tie():
    steps = [("token_id:4", {}), ("token_id:7", {"token_id:7": -1.0, "token_id:8": -1.001})]
    assert server._agrees(steps, [4, 7], 0)
    assert server._agrees(steps, [4, 8], 0.002)
    assert not server._agrees(steps, [4, 8], 0.0001)
    assert not server._agrees(steps, [4, 9], 0.002)
    assert not server._agrees(steps, [4, 7, 7], 0.002)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["/no/such/folder"], 1, "neither a folder nor a Hub id"),
        ([".", "--pack", "."], 1, "is no pack"),
        ([".", "--tolerance", "nan"], 2, "no number above 0"),
        ([".", "--profile", "inf3"], 1, "Did you mean 'inf2'"),
    ],
)
def test_mistakes_are_named(arguments, status, words):
    done = cli("verify", *arguments)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr


@pytest.mark.slow
def test_the_command_fails_on_a_fault_and_over_http(pack, planted):
    done = cli("verify", planted("batch"), "--pack", pack, "--serve", "--json", "--new-tokens", "8")
    assert (done.returncode, passed(json.loads(done.stdout))["batching"]) == (1, False)
    done = cli("verify", planted("theta"), "--pack", pack)
    assert done.returncode == 1
    assert "layer 1, in its attention" in done.stdout


@pytest.mark.slow
def test_real_weights_on_text_and_over_http():
    done = cli("verify", SMOLLM, "--dtype", "float32", "--serve", "--prompt-tokens", "80", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["inputs"], len(report["checks"])) == (0, "text", 6)
    assert all(passed(report).values())


@pytest.mark.slow
def test_a_model_on_an_sdk(tiny):
    options = ("--profile", "inf2", "--dtype", "float32", "--tensor-parallel-size", "2", "--json")
    report = json.loads(
        cli("verify", tiny("llama"), *options, path=[TESTS / "support/sdks/neuron"]).stdout
    )
    assert (report["route"], report["class"].rpartition(".")[2]) == ("sdk", "LlamaForSampling")
    assert passed(report) == {**ALL_PASSED, "prefix caching": None}
