import csv
import itertools

import finetune
import pytest

import jax_ops
from tests.training.test_step import FIXTURES

MODEL = str(FIXTURES / "encoders" / "bert")


def test_learns_and_saves_a_classifier(tmp_path, capsys):
    actions = itertools.product(["counted", "sorted", "packed", "mended"], ["at noon", "before the rain, twice", ""])
    rows = [(who, f"The {who} {did} it {when}") for did, when in actions for who in ("miller", "pilot", "nurse")]
    with open(tmp_path / "jobs.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("label", "text"), *rows[:30]])
    settings = ["--epochs", "25", "--learning-rate", "3e-3", "--batch-tokens", "200"]
    finetune.main([MODEL, str(tmp_path / "jobs.csv"), str(tmp_path / "out"), *settings])

    assert "100%" in capsys.readouterr().err
    labels, texts = zip(*rows, strict=True)
    assert tuple(result.label for result in jax_ops.load(tmp_path / "out").classify(texts)) == labels


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "two labels or more, got []"),
        ("text,class\na,b\n", "no field 'label', only 'text', 'class'; --text-column or --label-column names"),
        ("text,label\na,x\nb,c,y\n", "line 3: has 3 fields, but the header has 2"),
        ("text,label\na,x\nb\n", "line 3: has 1 field, but the header has 2"),
        ("text,label\na, \n", "line 2: has no label"),
        ("text,label\na,x\nb,x\n", "two labels or more, got ['x']"),
        ('text,label\n"a,x\nb,y\n', "unexpected end of data"),
    ],
)
def test_a_bad_file_is_one_clear_line(content, message, tmp_path, capsys):
    (tmp_path / "bad.csv").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        finetune.main([MODEL, str(tmp_path / "bad.csv"), str(tmp_path / "out")])
    (line,) = capsys.readouterr().err.splitlines()
    assert "bad.csv" in line and message in line
    assert not (tmp_path / "out").exists()
