"""For the tests of other people's programs, which `make peers` installs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.harness import MODELS


def models(variable, pattern):
    """Those that the environment variable lists, else the project's own."""
    given = [Path(path) for path in os.environ.get(variable, "").split(os.pathsep) if path]
    return pytest.mark.parametrize("model", given or sorted(MODELS.glob(pattern)), ids=lambda path: path.name)


def run(name, *arguments, cwd):
    program = shutil.which(name)
    assert program, f"{name} is not on PATH; make peers installs it"
    done = subprocess.run([program, *arguments], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, (done.stderr + done.stdout)[:2000]
    return done.stdout


def assert_runs_on_npu(model, npu):
    assert "CPU operators = 0 " in run("vela", "--accelerator-config", f"{npu}-256", model.name, cwd=model.parent)
