"""Parquet in and out."""

import datetime
import decimal
import gzip
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest

from tests.cli.stand_in import piped

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROOT = Path(__file__).parents[2]
VECTOR = pa.list_(pa.float32(), 2)


def write(name="in.parquet", **columns):
    pq.write_table(pa.table(columns), name)


def json_lines(ids):
    return "".join(json.dumps({"id": id, "text": "a"}) + "\n" for id in ids)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), "utf8")])
def test_every_type_of_string_is_read_whatever_the_file_is_called(run, kind):
    write("in", Text=pa.array(["é", "", "abc"], kind), other=[1.0, None, 2.0])
    assert run("embed in -o out.parquet") == (0, [])
    table = pq.read_table("out.parquet")
    assert table.schema == pa.schema({"id": pa.int64(), "embedding": VECTOR})
    assert table.to_pydict() == {"id": [1, 2, 3], "embedding": [[1, np.float32(1 / 3)], [0, 0], [3, 1]]}


@pytest.mark.parametrize(
    ("id", "kind", "spelled"),
    [
        (7, pa.int16(), 7),
        (2**64 - 1, pa.uint64(), 2**64 - 1),
        ("007", pa.string(), "007"),
        ("a", pa.large_string(), "a"),
        (b"\xff\0", pa.binary(), "ff00"),
        (uuid.UUID(int=1).bytes, pa.uuid(), str(uuid.UUID(int=1))),
        (decimal.Decimal("1.10"), pa.decimal128(5, 2), "1.10"),
        (datetime.date(2024, 1, 2), pa.date32(), "2024-01-02"),
        (1, pa.timestamp("ns"), "1970-01-01 00:00:00.000000001"),
        ({"a": 1}, pa.struct({"a": pa.int8()}), {"a": 1}),
    ],
    ids=str,
)
def test_ids_keep_their_type_in_parquet_and_are_spelled_in_json(run, id, kind, spelled):
    ids = pa.array([id, None], kind)
    write(id=ids, text=["a", "b"])
    assert run("embed in.parquet -o out.parquet") == run("embed in.parquet -o out") == (0, [])
    assert pq.read_table("out.parquet")["id"] == pa.chunked_array([ids])
    assert [json.loads(line)["id"] for line in Path("out").read_text().splitlines()] == [spelled, None]

    write(id=ids[:0], text=pa.nulls(0))
    assert run("embed in.parquet -o out.parquet") == (0, [])
    assert pq.read_table("out.parquet") == pa.schema({"id": kind, "embedding": VECTOR}).empty_table()


@pytest.mark.parametrize("ids", [range(10, 16, 2), [5, 3, 9], ["a", "b", "c"]], ids=str)
@pytest.mark.parametrize("dtype", [None, "category"])
def test_the_index_of_a_data_frame_gives_the_ids(run, ids, dtype):
    pd = pytest.importorskip("pandas")
    pd.DataFrame({"text": ["a"] * 3}, pd.Index(ids, name="id", dtype=dtype)).to_parquet("in.parquet")
    assert run("embed in.parquet -o out.parquet") == (0, [])
    assert pd.read_parquet("out.parquet")["id"].tolist() == list(ids)


@pytest.mark.parametrize(
    ("ids", "kind", "expected"),
    [
        ([None, -1], "int64", None),
        ([1, 2**63], "uint64", None),
        ([1, 1.5], "double", None),
        (["1", "é"], "string", None),
        ([-1, 2**63], "string", ["-1", str(2**63)]),
        ([1, "a", True, None, {"a": 1}, "\ud83d"], "string", ["1", "a", "true", None, '{"a": 1}', "\\ud83d"]),
    ],
)
def test_ids_from_json_take_a_type_that_holds_them_all(run, ids, kind, expected):
    with piped(json_lines(ids).encode()):
        assert run("embed -o out.parquet") == (0, [])
    assert pq.read_table("out.parquet")["id"] == pa.chunked_array([expected or ids], pa.type_for_alias(kind))


def test_a_late_id_of_another_type_fits_from_a_file_and_is_a_bad_record_from_a_pipe(run, monkeypatch):
    monkeypatch.setattr("jax_ops.cli.parquet_output._MOST_ROWS", 64)
    Path("in").write_text(json_lines([*range(200), "late"]))
    assert run("embed in -o out.parquet") == (0, [])
    assert pq.read_table("out.parquet")["id"].to_pylist() == [*map(str, range(200)), "late"]
    with piped(Path("in").read_bytes()):
        status, [skipped, count] = run("embed -o out.parquet --skip-bad")
    assert status == 0 and "line 201: the id is no int64" in skipped and "1 of 201" in count
    assert pq.read_table("out.parquet")["id"].to_pylist() == list(range(200))


@pytest.mark.parametrize(
    ("task", "columns", "message"),
    [
        ("embed", {"text": [1]}, "in.parquet: the column 'text' must hold strings, but its type is int64"),
        ("embed", {"text": [b"a"]}, "its type is binary"),
        ("embed", {"text": [None]}, "its type is null"),
        ("embed", {"text": [[{"role": "user"}]]}, "its type is list"),
        ("generate", {"prompt": [[1]]}, "must hold strings or lists of messages"),
        ("embed", {"body": ["a"]}, "in.parquet: has no field 'text', only 'body'"),
        ("embed", {"TEXT": ["a"], "Text": ["b"]}, "has 2 fields called 'text'"),
        ("rerank", {"query": ["a"]}, "has no field 'passage'"),
    ],
)
def test_a_wrong_column_is_named_and_never_skipped(refusal, task, columns, message):
    write(**columns)
    assert message in refusal(f"{task} in.parquet --skip-bad")


def test_a_bad_row_is_named_by_its_number(run, refusal):
    write(text=pa.array([b"a", None, b"\xff", b"overflow", b"abc"]).view(pa.string()))
    assert "in.parquet, row 2: the field 'text' must be a string, but is null" in refusal("embed in.parquet")
    status, [*skipped, _] = run("embed in.parquet -o out.parquet --skip-bad")
    assert status == 0 and [line.split(": ")[2] for line in skipped] == [f"in.parquet, row {n}" for n in (2, 3, 4)]
    assert pq.read_table("out.parquet")["id"].to_pylist() == [1, 5]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-20], "in.parquet: cannot be read as Parquet"),
        (lambda content: content[:100] + bytes(200) + content[300:], "in.parquet: cannot be read as Parquet"),
        (gzip.compress, "cannot come through a pipe or gzip"),
    ],
)
def test_a_damaged_file_stays_an_error(refusal, damage, message):
    write(text=[f"text {number}" for number in range(1000)])
    Path("in.parquet").write_bytes(damage(Path("in.parquet").read_bytes()))
    assert message in refusal("embed in.parquet --skip-bad")


def test_a_pipe_is_refused(refusal):
    write(text=["a"])
    with piped(Path("in.parquet").read_bytes()):
        assert "standard input: Parquet is read from its end" in refusal("embed")


# Arrow's memory is hidden from tracemalloc, and a child's ru_maxrss starts at its parent's.
_PEAKS = """import re
from jax_ops.cli import loading, main
from tests.cli.stand_in import Lengths
loading.load_model = lambda options: Lengths(size=512)
for name in ("small", "large"):
    assert main(["embed", "model", name, "-o", "out.parquet"]) == 0
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def test_more_rows_in_one_row_group_take_no_more_memory(tmp_path):
    """Holding the texts, the other column or the vectors of the larger file would take 50 MB more each."""
    for name, count in {"small": 10_000, "large": 35_000}.items():
        texts = pa.array([f"{number:2000}" for number in range(count)])
        pq.write_table(pa.table({"text": texts, "other": texts}), tmp_path / name, compression="none")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "-c", _PEAKS], cwd=tmp_path, env=environment)
    small, large = map(int, printed.split())
    assert large < small + 25_000 and pq.read_metadata(tmp_path / "out.parquet").num_rows == 35_000
    for file in tmp_path.iterdir():
        file.unlink()
