"""The example of each family of ops runs, and its own assertions hold."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("family", ["bert_ops", "ragged", "attention", "lists", "gpt_decoding", "alibi"])
def test_example_runs(family, capsys):
    runpy.run_path(str(EXAMPLES / f"{family}.py"), run_name="__main__")
    assert capsys.readouterr().out
