"""gzip in and out, CSV out, and how the output's format is chosen."""

import csv
import gzip
import io
import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest

from jax_ops.cli import arguments
from jax_ops.cli.csv_output import csv_lines
from jax_ops.cli.streams import Peeked
from tests.cli.stand_in import piped

JSON_LINES = b'{"id": "a", "text": "x"}\n{"id": "b", "text": "xyz"}\n'
AS_JSON = b'{"id": "a", "embedding": [1, 0.333333343]}\n{"id": "b", "embedding": [3, 1]}\n'
AS_CSV = b"\xef\xbb\xbfid,embedding_0,embedding_1\r\na,1,0.333333343\r\nb,3,1\r\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", gzip.compress(JSON_LINES)),
        ("A.CSV.GZ", gzip.compress("id,text\na,x\nb,xyz\n".encode("utf-16"))),
        ("joined.gz", gzip.compress(JSON_LINES[:30]) + gzip.compress(JSON_LINES[30:])),
        ("no-extension", gzip.compress(JSON_LINES)),
        ("not-packed.jsonl.gz", JSON_LINES),
        ("as-the-release-wrote.parquet", JSON_LINES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_gzip_is_told_by_its_bytes_and_the_format_inside_by_the_name(run, name, content):
    Path(name).write_bytes(content)
    assert run(f"embed {name} -o out") == (0, []) and Path("out").read_bytes() == AS_JSON


def test_gzip_comes_through_a_pipe(run):
    with piped(gzip.compress(JSON_LINES)):
        assert run("embed -o out") == (0, []) and Path("out").read_bytes() == AS_JSON


@pytest.mark.parametrize("content", [b"", b"P", b"PAR1\nPAR1", b"\x1f\x8b\x08", b"PAR1\x15\x00"])
def test_looking_at_a_pipe_that_gives_a_byte_at_a_time_loses_nothing(content):
    class Drip(io.BytesIO):
        def read(self, size):
            return super().read(1)

    stream = Peeked(Drip(content))
    assert (stream.is_gzip, stream.is_parquet) == (b"\x8b" in content, b"\x15" in content)
    assert b"".join(iter(lambda: stream.read(3), b"")) == content


@pytest.mark.parametrize(
    ("flags", "name", "content", "is_packed"),
    [
        ("", "x.CSV", AS_CSV, False),
        ("", "x.tsv", AS_CSV.replace(b",", b"\t"), False),
        ("", "x.csv.gz", AS_CSV, True),
        ("", "x.jsonl.gz", AS_JSON, True),
        ("", "x.gz", AS_JSON, True),
        ("--output-format csv", "x.jsonl", AS_CSV, False),
        ("--output-format csv.gz", "x", AS_CSV, True),
        ("--output-format gzip", "x", AS_JSON, True),
        ("--output-format jsonl", "x.csv", AS_JSON, False),
        ("--output-format jsonl", "x.parquet", AS_JSON, False),
        ("--output-format jsonl", "x.gz", AS_JSON, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_flag_or_else_the_name_tells_the_format(run, flags, name, content, is_packed):
    Path("in").write_bytes(JSON_LINES)
    status, warnings = run(f"embed in -o {name} {flags}")
    assert status == 0 and len(warnings) == (name.endswith(".gz") and not is_packed)
    assert (gzip.decompress if is_packed else bytes)(Path(name).read_bytes()) == content


@pytest.mark.parametrize("name", ["x.npy.gz", "x.parquet.gz"])
def test_a_binary_format_is_not_gzipped(refusal, name):
    assert "gzip is for jsonl, csv, tsv" in refusal("embed in", name)


@pytest.mark.parametrize(("input", "output"), [("in.parquet", "old.csv"), ("in.txt", "old.parquet")])
def test_without_pyarrow_parquet_is_one_line(refusal, monkeypatch, input, output):
    Path("in.parquet").write_bytes(b"PAR1\x15")
    Path("in.txt").write_text("a\n")
    monkeypatch.delitem(sys.modules, "jax_ops.cli.parquet_records", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    message = refusal(f"embed {input}", output)
    assert ".parquet: Parquet needs pyarrow" in message and "jax_ops[parquet]" in message


def test_a_table_numbers_records_without_an_id_and_has_a_header_without_records(run):
    Path("in.txt").write_text("a\n\nabc\n")
    assert run("embed in.txt -o x.csv") == (0, [])
    assert np.loadtxt("x.csv", delimiter=",", skiprows=1)[:, :2].tolist() == [[1, 1], [2, 0], [3, 3]]
    Path("in.txt").write_text("")
    assert run("embed in.txt -o x.csv") == (0, []) and Path("x.csv").read_bytes() == AS_CSV.splitlines(True)[0]


def cells(rows, columns):
    text = "".join(csv_lines(rows, columns, ",")).removeprefix("\ufeff")
    return list(csv.reader(io.StringIO(text, newline="")))


FORMULAS = ["=1+1", "+1", "-a", "@SUM(A1)", "\tx", "\rx", "\n=1", " =1", "＝1", "'tis"]
NUMBERS = ["007", "1e5", "1.10", "123456789012", "5%", "$5", "(5)", "1,000", " 5", "٣", "true", "#N/A", "#DIV/0!"]
DATES = ["3/4", "2024-01-02", "2024-01-02T03:04:05Z", "12:30", "5 pm", "MARCH1", "Sept 2, 2024"]
PLAIN = ["", "0", "42", "doc-1", "e5", "a=b", "May", "#nlp", "5 cats", "café 東京", 'a "b", c;\nd', "[1, 2]"]


@pytest.mark.parametrize("text", [*FORMULAS, *NUMBERS, *DATES, *PLAIN])
def test_text_stays_text_in_ids_labels_and_headers(text):
    row = {"id": text, "label": text, "probabilities": {text: -1e-7}}
    header, written = cells([row], {"label": "string", "probabilities": {text: "float64"}})
    expected = text if text in PLAIN else f"'{text}"
    assert header == ["id", "label", expected] and written == [expected, expected, "-1e-07"]


def test_numbers_stay_numbers():
    rows = [{"id": id, "logit": np.float32(-0.1)} for id in (-5, 1.5, None, {"a": 1})]
    assert cells(rows, {"logit": "float32"})[1:] == [[id, "-0.1"] for id in ("-5", "1.5", "", '{"a": 1}')]


def test_a_label_never_takes_the_name_of_another_column():
    [header] = cells([], {"label": "string", "probabilities": {"en": "float64", "id": "float64"}})
    assert header == ["id", "label", "probabilities_en", "probabilities_id"]


def test_any_text_comes_back_without_one_leading_apostrophe():
    rng = random.Random(0)
    texts = ["".join(rng.choices("=+-@\t\r\n'\",; 01e/aé", k=rng.randrange(5))) for _ in range(3000)]
    _, *rows = cells([{"id": text, "text": text} for text in texts], {"text": "string"})
    assert [[cell.removeprefix("'") for cell in row] for row in rows] == [[text, text] for text in texts]
    assert not [text for text, _ in rows if text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@"))]


_COMMON = {"output": "x", "format": "csv", "field": "x", "encoding": "x", "no-quotes": None, "revision": "x"}
_COMMON |= {"dtype": "float32", "max-batch-tokens": "1"}
RELEASED_FLAGS = {
    "embed": {"prefix": "x", "max-length": "1", "pooling": "max", "normalize": None, "no-normalize": None},
    **{task: {"max-length": "1"} for task in ("rerank", "answer", "classify")},
    "generate": dict.fromkeys(["max-new-tokens", "num-beams", "temperature", "top-k", "top-p", "seed"], "1"),
}


@pytest.mark.parametrize("task", RELEASED_FLAGS)
def test_the_shortest_abbreviations_of_the_release_keep_their_meaning(task):
    flags = _COMMON | RELEASED_FLAGS[task]

    def shortest(flag):
        starts = (flag[:end] for end in range(1, len(flag) + 1))
        return next(start for start in starts if sum(other.startswith(start) for other in flags) == 1)

    def parse(spell):
        words = [f"--{spell(flag)}" + (f"={value}" if value else "") for flag, value in flags.items()]
        return arguments.parse([task, "model", *words])

    assert parse(shortest) == parse(str) == parse(lambda flag: flag[: max(len(shortest(flag)), len(flag) - 1)])


def test_the_bar_can_be_asked_for_without_a_terminal(run):
    Path("in").write_text(json.dumps({"text": "a"}))
    assert "1/1" in run("embed in -o out --progress")[1][-1]
