"""A first `make` with the wrong Python says so in one line, and the next try works."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.fixture
def make(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copytree(ROOT / "requirements", tmp_path / "requirements")
    env = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME")}

    def run(python=""):
        command = ["make", ".venv/pyvenv.cfg", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def python_that(starts_with, file):
    """A stand-in for another Python: this one, which first runs `starts_with`."""
    code = f"import sys; sys.executable = {str(file)!r}; {starts_with}; exec(sys.argv[2])"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{code}" "$@"\n')
    file.chmod(0o755)
    return file


def test_each_cause_is_named_and_a_retry_replaces_what_an_old_python_left(make, tmp_path):
    old = python_that("sys.version_info = (3, 10, 0)", tmp_path / "old")
    bare = python_that("sys.modules['ensurepip'] = None", tmp_path / "bare")
    for python, cause in [(old, "is 3.10"), (bare, "-venv"), (tmp_path / "none", "not found")]:
        done = make(python)
        line, _from_make = done.stderr.splitlines()
        assert done.returncode and cause in line and not (tmp_path / ".venv").exists()

    python_that("sys.version_info = (3, 10, 0)", tmp_path / ".venv/bin/python")
    assert make(sys.executable).returncode == 0
    subprocess.run([tmp_path / ".venv/bin/python", "-m", "pip", "--version"], check=True)

    (mine := tmp_path / ".venv/mine").touch()  # a working one is left alone
    assert make().returncode == make(sys.executable).returncode == 0
    assert make(old).returncode and mine.exists()
