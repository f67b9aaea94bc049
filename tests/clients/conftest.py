import openai
import pytest

from support.chats import body_of, said_in
from support.parrot import save_parrot
from support.server import KEY, serving


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    return save_parrot(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="package")
def server(parrot, tmp_path_factory):
    flags = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    flags += " --max-model-len 512"
    with serving(parrot, tmp_path_factory.mktemp("server"), *flags.split()) as running:
        yield running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture
def ask(server):
    """What the one choice says, which must be the same in a stream."""

    def ask(cue, **fields):
        bodies = [body_of(cue, **fields, stream=stream) for stream in (False, True)]
        whole, streamed = (said_in(server.post("/v1/chat/completions", own)) for own in bodies)
        assert whole == streamed
        [said] = whole
        return said

    return ask
