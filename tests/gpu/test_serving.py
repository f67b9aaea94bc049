"""On the simulated GPU, a server takes what stock takes, and notices a hung device as soon."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import requests

from support.checkpoints import save_random, save_tiny
from support.cluster import wait_until
from support.engines import SMOLLM, attempt, outcome, refusal, sampling
from support.gpu import on_gpu
from support.on_gpu import WIDE
from support.process import TESTS, fresh, python
from support.releases import only_before, only_since
from support.server import serving
from support.vision import save_llava, save_tokenizer


def test_a_step_has_stocks_time():
    code = """
        import vllm_hijack
        from vllm.engine.async_llm_engine import ENGINE_ITERATION_TIMEOUT_S
        print(vllm_hijack.current_profile().name, ENGINE_ITERATION_TIMEOUT_S)
    """
    assert python(code, env=on_gpu()).stdout.split()[-2:] == ["cuda", "60"]


@only_before("0.6.4", "the server's engine has no heartbeat")
def test_health_fails_when_the_device_hangs(tmp_path):
    model, hang = save_tiny(tmp_path / "model", "llama", **WIDE), tmp_path / "hang"
    save_tokenizer(model)
    # Stock gives its engine three times this, which is 30 s by default.
    env = on_gpu(PYTHONPATH=str(TESTS), SIMULATED_GPU_HANG=str(hang), VLLM_RPC_TIMEOUT="3000")
    sizes = ("--enforce-eager", "--max-num-seqs", "8", "--num-gpu-blocks-override", "32")

    def is_healthy():
        with suppress(requests.ConnectionError):
            return server.get("/health").ok

    with serving(model, tmp_path, *sizes, env=env) as server, ThreadPoolExecutor() as pool:
        assert server.complete(prompt=[5, 6]).ok
        assert is_healthy()
        hang.touch()
        stuck = pool.submit(server.complete, prompt=[5, 6])
        try:
            wait_until(lambda: not is_healthy(), 120)
        finally:
            hang.unlink()
        assert stuck.exception() or stuck.result().status_code >= 500


def ids_taken(folder):
    """Molmo's processor is the checkpoint's own code, so only the check of its ids is run."""
    from vllm_hijack.serving import arrival

    from vllm import EngineArgs, ModelRegistry

    unloaded = {"trust_remote_code": True, "load_format": "dummy", "swap_space": 0}

    def check(model, token):
        config = EngineArgs(model, **unloaded).create_engine_config()
        return attempt(arrival.check, config.model_config, [5, token], sampling(), None)

    results = {token: check(folder.molmo, token) for token in (256 + 127, 256 + 128)}
    llava, _ = ModelRegistry.resolve_model_cls(["LlavaForConditionalGeneration"])
    plugin = type("Plugin", (llava,), {"__module__": __name__})
    results["stock's class"] = check(folder.llava, -200)
    ModelRegistry.register_model("LlavaForConditionalGeneration", plugin)
    return {**results, "a plugin's class": check(folder.llava, -200)}


@only_since("0.6.3", "there is no Molmo")
def test_ids_past_the_vocabulary_are_taken_where_the_class_takes_them(tmp_path):
    config = {"model_type": "molmo", "architectures": ["MolmoForCausalLM"], "vocab_size": 256}
    config.update(embedding_size=256, hidden_size=128, num_attention_heads=2, num_hidden_layers=1)
    config["auto_map"] = {"AutoConfig": "config_molmo.MolmoConfig"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "config_molmo.py").write_text(
        "from transformers import PretrainedConfig\n\n\n"
        "class MolmoConfig(PretrainedConfig):\n    model_type = 'molmo'\n"
    )
    given = SimpleNamespace(molmo=str(tmp_path), llava=save_llava(tmp_path / "llava"))
    results = fresh(ids_taken, given, env=on_gpu(HF_MODULES_CACHE=tmp_path / "modules"))
    assert outcome(results[256 + 127]) is outcome(results["a plugin's class"]) is None
    assert "Ids run from 0 to 383" in refusal(results[256 + 128])
    assert "-200" in refusal(results["stock's class"])


@only_since("0.6.4", "an embedding server takes no messages")
def test_an_embedding_server_takes_messages(tmp_path):
    from transformers import AutoTokenizer, MistralConfig, MistralModel

    config = MistralConfig(49152, intermediate_size=96, num_hidden_layers=1, **WIDE)
    model = save_random(tmp_path / "model", MistralModel(config))
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(model)
    template = ("--chat-template", "{% for m in messages %}{{ m.content }}{% endfor %}")
    sizes = ("--max-model-len", "64", "--num-gpu-blocks-override", "8")
    env = on_gpu(PYTHONPATH=str(TESTS))
    with serving(model, tmp_path, *template, *sizes, env=env) as server:
        message = {"role": "user", "content": "Hello"}
        plain, chat = (
            server.post("/v1/embeddings", {"model": "m", "add_special_tokens": True, **body})
            for body in ({"input": "Hello"}, {"messages": [message]})
        )
    assert chat.status_code == 200, chat.text
    assert chat.json()["data"] == plain.json()["data"]
