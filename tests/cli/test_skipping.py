"""`--skip-bad` passes over what is a record's fault, and over nothing else."""

import gzip
import json
import random
from pathlib import Path

import pytest

from jax_ops.cli import lines
from tests.cli.stand_in import piped

BAD_ANYWHERE = [b'{"other": 1}', b'{"text": null}', b'{"text": 7}', b"7", b'{"text": "a", "text": "b"}']
BAD_ANYWHERE += [b'{"text": "a", "id": NaN}', b'{"text": "\xff"}', b'{"text": "overflow"}']
LAYOUTS = {  # what stands before the records, a good one, the bad ones, what parts them, and what follows
    "a.txt": (b"", b"%s", [b"\xff", b"a\0", b"overflow"], b"\n", b""),
    "a.jsonl": (b"", b'{"text": "%s"}', [*BAD_ANYWHERE, b'{"text": "cut', b"\0\0", b"[" * 5000], b"\n", b"\n"),
    "a.json": (b"[", b'{"text": "%s"}', BAD_ANYWHERE, b",\n", b"]"),
    "a.csv": (b"n,text\n", b"1,%s", [b"1", b"1,a,b", b'1,"a"b', b"1,\xff", b'1,"\xff\n2,b"', b"1,\0"], b"\r\n", b""),
}


def lengths(path="out"):
    return [(row["id"], row["embedding"][0]) for row in map(json.loads, Path(path).read_text().splitlines())]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_each_bad_record_gets_a_line_and_the_others_keep_their_numbers(run, name, seed):
    before, good, bad, between, after = LAYOUTS[name]
    records = [*bad, *range(1, 9)]
    random.Random(seed).shuffle(records)
    records.insert(0, 9)  # it settles the encoding
    spelled = [good % ("é" * record).encode() if isinstance(record, int) else record for record in records]
    Path(name).write_bytes(before + between.join(spelled) + after)

    status, (*skipped, count) = run(f"embed {name} -o out --skip-bad")
    assert status == 0 and count == f"jax-ops: skipped {len(bad)} of {len(records)} records"
    assert lengths() == [(number, record) for number, record in enumerate(records, 1) if isinstance(record, int)]
    starts = [1 + (before + between.join([*spelled[:i], b""])).count(b"\n") for i, x in enumerate(records) if x in bad]
    assert sorted(line.split(": ")[2] for line in skipped) == sorted(f"{name}, line {start}" for start in starts)
    assert run(f"embed {name} -o out")[0] == 2


def test_a_pipe_goes_on_after_a_line_that_is_too_large(run, monkeypatch):
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 1000)
    with piped(b"a\n" + b"x" * 200_000 + b"\nabc\n"):
        status, [skipped, _] = run("embed -o out --skip-bad")
    assert status == 0 and "line 2: the record is larger" in skipped and lengths() == [(1, 1), (3, 3)]


def test_one_line_in_no_known_encoding_is_skipped(run):
    Path("a.txt").write_bytes(b"a\n\x81\x8d\nabc\n")
    assert run("embed a.txt -o out --skip-bad")[0] == 0 and lengths() == [(1, 1), (3, 3)]


def test_own_ids_are_kept_and_a_mix_with_numbers_gets_a_warning(run):
    Path("a.jsonl").write_text('{"id": "x", "text": "a"}\n\n{"id": "y"}\n{"text": "abc"}\n')
    status, [warning, _, _] = run("embed a.jsonl -o out --skip-bad")
    assert status == 0 and "only some records have an id" in warning and lengths() == [("x", 1), (3, 3)]


PACKED = gzip.compress(b"".join(b"line %d\n" % number for number in range(1000)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.txt.gz", PACKED[:-20], "gzip data is cut short or damaged"),
        ("checksum.txt.gz", PACKED[:-8] + bytes(8), "gzip data is cut short or damaged"),
        ("garbled.txt.gz", PACKED[:10] + b"\xff" * 50, "gzip data is cut short or damaged"),
        ("a.csv", b"id,body\n1,a\n", "the header has no field 'text'"),
        ("a.jsonl", b'{"body": "a"}\n' * 3, "every record is bad; the first is a.jsonl, line 1: has no field 'text'"),
        ("a.csv", b'id,text\n1,a\n2,"open\n3,b\n4,c\n', "line 3: a quoted field is not closed"),
        ("a.json", b'[{"text": "a"},\n{"text" "b"}, {"text": "c"}]', "line 2: is not JSON"),
        ("a.xlsx", b"PK\x03\x04\x14\0\nabc\n", "this is no text file"),
        ("a.txt", "ok\nПривет, мир\nПока, мир\n".encode("cp1251"), "line 2: is neither UTF-8"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "does not start as Parquet does"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_of_the_whole_input_stays_an_error(refusal, name, content, message):
    Path(name).write_bytes(content)
    assert message in refusal(f"embed {name} --skip-bad")


def test_a_pipe_with_no_good_record_leaves_the_old_output(run):
    Path("out").write_text("kept")
    with piped(b'{"body": "a"}\n'):
        status, [_, error] = run("embed -o out --skip-bad")
    assert status == 2 and "every record is bad" in error and Path("out").read_text() == "kept"


@pytest.mark.parametrize(("flags", "output"), [("", "old.npy"), ("--output-format npy", "old")])
def test_it_is_refused_with_npy(refusal, flags, output):
    assert "--skip-bad is refused with .npy" in refusal(f"embed a.txt --skip-bad {flags}", output)
