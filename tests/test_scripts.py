"""The interpreter selection of scripts/setup, and the handling of missing programs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OLD_PYTHON_SCRIPT = '[ "$1" = --version ] && echo Python 3.11.2'  # fails the version check
S3_TESTS = """
import pytest
from scripts.servers import S3

@pytest.fixture
def s3():
    return S3()

def test_in_fixture(s3): pass
def test_in_body(): S3()
def test_without_program(): pass
"""


def run_pytest(directory, source, ci):
    """Run `source` under this project's conftest.py, with no programs installed."""
    (directory / "test_example.py").write_text(source)
    environment = {
        "CI": ci,
        "PATH": str(directory),
        "XDG_CACHE_HOME": str(directory),
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest"]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_missing_program_skips_its_tests_and_prints_remedy(tmp_path):
    result = run_pytest(tmp_path, S3_TESTS, ci="")
    *_, reason, first_test, second_test, totals = filter(None, result.stdout.splitlines())
    assert result.returncode == 0
    assert reason.startswith("weed is not on the PATH. Install SeaweedFS, or micromamba")
    assert first_test.strip() == "test_example.py::test_in_fixture"
    assert second_test.strip() == "test_example.py::test_in_body"
    assert "1 passed, 2 skipped" in totals


@pytest.mark.parametrize(
    ("source", "expected_totals"),
    [
        (S3_TESTS, "1 failed, 1 passed, 1 error"),
        ("import pytest\ndef test_example(): pytest.skip('any reason')", "1 skipped"),
    ],
    ids=["missing program", "explicit skip"],
)
def test_ci_fails_instead_of_skipping(tmp_path, source, expected_totals):
    result = run_pytest(tmp_path, source, ci="true")
    assert result.returncode == 1
    assert expected_totals in result.stdout


def write_program(path, script):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def run_setup(directory, script):
    """Run `script` after scripts/setup, with only `directory`/bin on the PATH."""
    for program in ("cat", "cksum", "dirname"):
        (directory / "bin" / program).symlink_to(shutil.which(program))
    environment = {"PATH": str(directory / "bin"), "STREAMNB_VENV": str(directory / "venv")}
    command = [shutil.which("bash"), "-c", f'source "$0"; {script}', ROOT / "scripts/setup"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_setup_names_required_and_installed_python_versions(tmp_path):
    write_program(tmp_path / "bin/python3", OLD_PYTHON_SCRIPT)
    result = run_setup(tmp_path, "install_streamnb")
    assert result.returncode == 1
    assert "requires Python 3.15 or later" in result.stderr
    assert "python3 is Python 3.11.2" in result.stderr
    assert not (tmp_path / "venv").exists()


def test_setup_recreates_venv_of_older_python(tmp_path):
    write_program(tmp_path / "venv/bin/python", OLD_PYTHON_SCRIPT)
    (tmp_path / "venv/pyvenv.cfg").write_text("version = 3.11.2\n")
    (tmp_path / "venv/installed-core").touch()
    write_program(tmp_path / "bin/python3", f'exec "{sys.executable}" "$@" --without-pip')
    result = run_setup(tmp_path, "install_wheels() { :; }; install_streamnb; python -V")
    assert result.stdout.split() == ["Python", sys.version.split()[0]], result.stderr
    assert not (tmp_path / "venv/installed-core").exists()
