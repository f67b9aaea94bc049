import pytest

from support.server import save_chat_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))
