import contextlib

import numpy as np
import pytest

from architectures import CONFIGS
from editing import put_tensors
from formats import FORMATS
from generate import random_model, write_checkpoint
from harness import MODEL, THREE_DRAFTS, Server
from tensors import rounded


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


@pytest.fixture(scope="session")
def flash(tmp_path_factory):
    """A tiny GLM-5.3-Flash of random weights, with a trace of its vision tower."""
    folder = tmp_path_factory.mktemp("flash")
    write_checkpoint(random_model(CONFIGS["glm-5.3-flash"]), FORMATS["bf16"], folder)
    put_tensors(folder, {"model.visual.post_layernorm.weight": rounded(np.ones(8), "BF16")})
    return folder


@pytest.fixture
def serve(tmp_path_factory):
    """Starts servers with a test's own arguments."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **variables: stack.enter_context(
            Server(tmp_path_factory.mktemp("server"), *arguments, **variables)
        )
