"""The example of each family of ops runs, and its own assertions hold."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("family", ["bert_ops", "ragged", "attention", "lists", "gpt_decoding", "alibi"])
def test_example_runs(family, capsys):
    runpy.run_path(str(EXAMPLES / f"{family}.py"), run_name="__main__")
    assert capsys.readouterr().out


def test_a_flax_model_learns_from_packed_documents():
    example = runpy.run_path(str(EXAMPLES / "packed_documents.py"))
    assert example["train"](steps=100) < 0.7 * np.log(3)  # ln 3 is the best without attention
