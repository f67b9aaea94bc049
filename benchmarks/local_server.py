"""A server on 127.0.0.1 for the benchmarks, and the models that they use."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_tiny_model(folder: str, context: int) -> str:
    """Random weights with SmolLM2's tokenizer, so that only the cost around the model shows."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = LlamaConfig(len(tokenizer), num_hidden_layers=2, initializer_range=0.1, **sizes)
    config.max_position_embeddings = context
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def serving(model: str, *options: str) -> Iterator[tuple[str, psutil.Process]]:
    """Gives the server's URL and its process. The model's name is `m`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    own = f"--host 127.0.0.1 --port {port} --served-model-name m".split()
    command = [sys.executable, "-m", "vllm_hijack", "serve", model, *own, *options]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        env["OUTLINES_CACHE_DIR"] = f"{folder}/outlines"
        server = subprocess.Popen(command, env={**os.environ, **env}, stdout=log, stderr=log)
        try:
            while not _listens(port):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"The server did not start:\n{log.read()[-3000:]}")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}", psutil.Process(server.pid)
        finally:
            server.terminate()
            server.wait(60)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def memory_mib(server: psutil.Process) -> float:
    return sum(p.memory_info().rss for p in (server, *server.children(recursive=True))) / 2**20
