"""Real files from the model hub, kept in the build folder. A test that cannot have them is skipped."""

import os
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from harness import WINNOW

CACHE = WINNOW.parent / "hub-cache"


def public_file(repository: str, name: str) -> Path:
    """By way of huggingface_hub, so that a fault in our own downloader is a failure and not a skip."""
    try:
        return Path(hf_hub_download(repository, name, cache_dir=CACHE, token=False))
    except OSError as error:
        pytest.skip(f"{repository} cannot be had: {type(error).__name__}")


def hub_variables() -> dict[str, str]:
    """Those that let winnow reach the hub as the user would, but without their token or cache."""
    settings = re.compile(r"HF_ENDPOINT|HF_HUB_(OFFLINE|\w+_TIMEOUT)|.*_proxy", re.IGNORECASE)
    theirs = {name: value for name, value in os.environ.items() if settings.fullmatch(name)}
    return {"HF_HUB_OFFLINE": "0"} | theirs | {"HF_HUB_CACHE": str(CACHE)}
