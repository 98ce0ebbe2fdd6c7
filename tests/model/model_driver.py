"""Runs driver.cc."""

import json
import subprocess

from harness import CAPABILITY, DEVICE_KIND, PATIENCE, WINNOW, environment

DEFAULTS = dict(device=DEVICE_KIND, capability=CAPABILITY, ranks=1, dcp=1, cache="bfloat16", activations="bfloat16")


def score_runs(folder, runs, **settings):
    """Each run is (ids, rows in a pass). Returns their scores, and the log."""
    job = DEFAULTS | dict(model=str(folder), overrides={}, runs=[dict(ids=ids, chunk=n) for ids, n in runs]) | settings
    options = dict(env=environment(), capture_output=True, text=True, timeout=PATIENCE, check=False)
    result = subprocess.run([WINNOW.parent / "tests/model_driver"], input=json.dumps(job), **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr
