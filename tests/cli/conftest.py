from pathlib import Path

import pytest

from jax_ops.cli import loading, main
from tests.cli.stand_in import Lengths


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs a command line with the stand-in, in an empty folder. Gives the status, and the lines of standard error."""
    monkeypatch.setattr(loading, "load_model", lambda options: Lengths())
    monkeypatch.chdir(tmp_path)

    def run(line):
        task, *arguments = line.split()
        status = main([task, "model", *arguments])
        return status, capsys.readouterr().err.splitlines()

    return run


@pytest.fixture
def refusal(run, monkeypatch):
    """Gives the one line with which a command fails, before it loads the model and without harm to any file."""

    def refusal(line, output="old.csv"):
        Path(output).write_text("kept")
        before = sorted(Path().iterdir())
        with monkeypatch.context() as patch:
            patch.setattr(loading, "load_model", lambda options: pytest.fail("the model was loaded"))
            status, [message] = run(f"{line} -o {output}")
        assert status == 2 and Path(output).read_text() == "kept" and sorted(Path().iterdir()) == before
        return message

    return refusal
