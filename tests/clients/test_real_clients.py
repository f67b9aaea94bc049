"""Each real client completes a two-turn tool loop and a structured answer, streamed and not."""

import json
import os

import jsonschema
import pytest

from support.chats import WEATHER
from support.parrot import ANSWER
from support.process import TESTS, run
from support.server import KEY

PYTHON = os.environ.get("TEST_CLIENTS")
pytestmark = pytest.mark.skipif(not PYTHON, reason="scripts/test-clients runs these")

QUIET = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": None,
}
CLIENTS = ["litellm", "litellm, as openai"]
CLIENTS += [f"{n}{api}" for n in ("openai", "langchain", "agents") for api in ("", ", responses")]


@pytest.fixture(scope="module")
def results(server):
    # Isolated, so that the script's neighbours can't hide a package.
    script = TESTS / "support/real_clients.py"
    output = run(PYTHON, "-I", script, f"{server.url}/v1", KEY, env=QUIET).stdout
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_loop_and_a_structured_answer(results, client, stream):
    result = results[client][stream]
    assert "error" not in result, result["error"]
    [arguments] = result["calls"]
    jsonschema.validate(arguments, WEATHER)
    assert result["text"] == ANSWER
    jsonschema.validate(result["answer"], WEATHER)
