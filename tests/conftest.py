import pytest

from paddle_post.common.runtime import start_paddle

start_paddle("cpu")  # before a test module imports Paddle untuned


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))
