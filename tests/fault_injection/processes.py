"""Runs a script in a new interpreter, which has loaded no kernel and issued no warning."""

import os
import subprocess
import sys

# Adam's first step on a gradient of 1 equals its learning rate.
PREAMBLE = """
import os, sys
import numpy as np
import optdsl
from optdsl import std

def check_adam_step(size=5, **options):
    optimizer, param = std.adam(0.25, **options), np.zeros(size, np.float32)
    optimizer.update(param, np.ones(size, np.float32))
    np.testing.assert_allclose(param, -0.25, 1e-6)
    return optimizer.last_backend
"""


def start_script(script, setup_code="", **environment):
    return subprocess.Popen(
        [sys.executable, "-W", "always::UserWarning", "-c", setup_code + PREAMBLE + script],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_output(process):
    try:
        return process.communicate(timeout=600)[0]
    finally:
        process.kill()


def run_script(script, setup_code="", **environment):
    """Return the script's output, and assert that it exits with status 0."""
    output = wait_for_output(process := start_script(script, setup_code, **environment))
    assert process.returncode == 0, output
    return output
