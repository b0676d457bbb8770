import runpy
from pathlib import Path

import jax
import pytest


@pytest.mark.hub
def test_the_demo_finds_the_right_passages_and_says_where_it_ran(capsys):
    demo = runpy.run_path(str(Path(__file__).parents[2] / "examples/demo.py"))
    demo["main"](demo["QUESTIONS"])
    heading, *searches = capsys.readouterr().out.split("\n\n")
    assert f"runs on the {jax.default_backend().upper()}" in heading
    for search, word in zip(searches, ["flat tyre", "Tides", "interest"], strict=True):
        assert word in search.splitlines()[1]
