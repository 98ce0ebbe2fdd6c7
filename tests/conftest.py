import contextlib

import pytest

from harness import MODEL, THREE_DRAFTS, Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The bundled model with three drafts. Its scores are held to the limits of BF16 activations on every device."""
    flags = ("--served-model-name", "tiny", "--activation-dtype", "bfloat16", *THREE_DRAFTS)
    with Server(tmp_path_factory.mktemp("server"), MODEL, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def plain_server(tmp_path_factory):
    """The same without drafts, and with room for one request at a time."""
    with Server(tmp_path_factory.mktemp("server"), MODEL, "--max-num-seqs", "1") as running:
        yield running


@pytest.fixture
def serve(tmp_path_factory):
    """Starts servers with a test's own arguments."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **variables: stack.enter_context(
            Server(tmp_path_factory.mktemp("server"), *arguments, **variables)
        )
