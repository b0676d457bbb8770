"""What the command writes, and what it leaves behind when something goes wrong."""

import gc
import json
import os
import re
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jax_ops.cli import loading, main
from tests.cli.stand_in import Lengths

ROOT = Path(__file__).parents[2]
EMBED = [sys.executable, "-m", "tests.cli.stand_in", "embed", "model"]


@pytest.fixture(autouse=True)
def in_a_folder_with_the_stand_in(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "load_model", lambda options: Lengths())
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("a\n\nabcde\n")


def start(*arguments, prefix=(), **streams):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([*prefix, *EMBED, *arguments], env=environment, stderr=subprocess.PIPE, **streams)


def test_json_lines_carry_the_id_and_the_exact_floats(capsys):
    ids = [7, "007", None, 2**70, {"a": [1.5]}, "é\u2028\ud83d"]
    Path("in.jsonl").write_text("".join(json.dumps({"text": "a", "id": id}) + "\n" for id in ids) + '{"text": ""}')
    assert main(["embed", "model", "in.jsonl"]) == 0
    *rows, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert [row["id"] for row in rows] == ids and last == {"embedding": [0, 0]}
    assert np.float32(rows[0]["embedding"][1]) == np.float32(1 / 3)


@pytest.mark.parametrize("count", [0, 1, 1234])
def test_npy_holds_every_row(count):
    Path("in.txt").write_text("".join("x" * (i % 9) + "\n" for i in range(count)))
    assert main(["embed", "model", "-o", "out.npy", "in.txt"]) == 0
    array = np.load("out.npy")
    assert array.dtype == np.float32 and array.shape == (count, 2)
    assert array[:, 0].tolist() == [i % 9 for i in range(count)]


def test_replacing_a_file_keeps_its_link_and_its_mode():
    Path("real").touch(0o600)
    Path("link").symlink_to("real")
    assert main(["embed", "model", "in.txt", "-o", "link"]) == 0
    assert Path("link").is_symlink() and Path("real").stat().st_mode & 0o777 == 0o600
    assert len(Path("real").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("embed model absent.txt -o old", "absent.txt: No such file or directory"),
        ("embed model . -o old", ".: Is a directory"),
        ("embed model in.txt -o absent/out", "absent/out: No such file or directory"),
        ("embed model in.txt -o .", ".: Is a directory"),
        ("embed model old -o old", "old: this is the input"),
        ("embed model in.txt --format jsonl -o old", "in.txt, line 1: is not JSON"),
        ("embed model in.txt --encoding klingon -o old", "no text encoding is called 'klingon'"),
        ("embed model overflows.txt -o old", "overflows.txt, line 101: the model's result is not finite"),
        ("embed model in.txt --max-length many", "--max-length: invalid int value: 'many'"),
        ("embed model in.txt --top-k 3", "unknown arguments: --top-k 3"),
        ("classify model in.txt -o out.npy", "out.npy: only embed writes .npy"),
        ("rerank model in.txt --field q", "--field must be given once for each of query, passage"),
        ("rerank model in.txt --format text", "in.txt: plain text has no field 'query'"),
        ("", "required: COMMAND"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(capsys, arguments, message):
    Path("old").write_text("kept")
    Path("overflows.txt").write_text("fine\n" * 100 + "overflow\n")
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith("jax-ops: error: ") and message in err and err.count("\n") == 1
    assert Path("old").read_text() == "kept" and sorted(os.listdir()) == ["in.txt", "old", "overflows.txt"]


@pytest.mark.parametrize(
    ("name", "header", "row", "output"),
    [
        ("a.txt", "", "{}", "out.npy"),
        ("a.csv", "id,text\n", '1,"{}"', "out.jsonl"),
        ("a.jsonl", "", '{{"text": "{}"}}', "out.npy"),
    ],
)
def test_ten_times_the_records_take_no_more_memory(name, header, row, output):
    def peak(count):
        Path(name).write_text(header + (row.format("word " * 40) + "\n") * count)
        gc.collect()  # empties Python's free lists, which the first 2,000 records then fill
        tracemalloc.start()
        try:
            assert main(["embed", "model", name, "-o", output]) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports
    assert peak(25_000) < peak(2500) + 100_000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_old_file_survives_an_interrupt(number):
    Path("old").write_text("kept")
    # A test run in the background starts with Ctrl-C ignored, and would hand that on.
    with start("-o", "old", prefix=["env", "--default-signal=INT"], stdin=subprocess.PIPE) as process:
        process.stdin.write(b"word\n" * 100_000)  # more than a pipe holds, so the command is at work after this
        process.stdin.flush()
        assert len(os.listdir()) == 3
        process.send_signal(number)
        assert process.wait() == 128 + number and b"Traceback" not in process.stderr.read()
    assert Path("old").read_text() == "kept" and sorted(os.listdir()) == ["in.txt", "old"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_does_not_wait_for_the_device(number):
    Path("in.txt").write_text("endless\n")
    prefix = ["env", "--default-signal=INT", "JAX_PLATFORMS=cpu"]
    with start("in.txt", "-o", "out", prefix=prefix, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"at work\n"
            process.send_signal(number)
            assert process.wait(120) == 128 + number
        finally:
            process.kill()
    assert os.listdir() == ["in.txt"]


@pytest.mark.parametrize("redirection", ["in.txt >> in.txt", "< in.txt >> in.txt", "in.txt -o /dev/fd/3 3>> in.txt"])
def test_output_that_would_be_read_as_input_is_refused(redirection):
    with start(prefix=["sh", "-c", f'ulimit -f 100 && exec "$@" {redirection}', "sh"]) as process:
        assert re.search(b"error: .*(would be read as input|this is the input)", process.stderr.read())
    assert process.returncode == 2 and Path("in.txt").read_text() == "a\n\nabcde\n"


@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}", "link"])
def test_an_open_file_is_written_where_it_stands(name):
    Path("log").write_text("kept\n")
    with open("log", "ab") as log:
        Path("link").symlink_to(f"/dev/fd/{log.fileno()}")
        assert main(["embed", "model", "in.txt", "-o", name.format(log.fileno())]) == 0
    kept, *rows = Path("log").read_text().splitlines()
    assert kept == "kept" and [json.loads(row)["embedding"][0] for row in rows] == [1, 0, 5]


def test_npy_to_a_pipe_is_refused_before_any_work(monkeypatch, capsys):
    monkeypatch.setattr(loading, "load_model", lambda options: pytest.fail("the model was loaded"))
    os.mkfifo("out.npy")
    reader = os.open("out.npy", os.O_RDONLY | os.O_NONBLOCK)
    assert main(["embed", "model", "in.txt", "-o", "out.npy"]) == 2
    os.close(reader)
    assert "out.npy: a .npy starts with its number of rows, so it cannot go to a pipe" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["x.xlsx", "X.NPZ", "x.csv.bz2", "x.jsonl", "x.json", "x"])
def test_the_name_of_another_format_gets_json_lines_and_a_warning(name, capsys):
    assert main(["embed", "model", "in.txt", "-o", name]) == 0
    assert [json.loads(row)["embedding"][0] for row in Path(name).read_text().splitlines()] == [1, 0, 5]
    is_misleading = name not in ("x.jsonl", "x.json", "x")
    assert capsys.readouterr().err.count(f"warning: {name}: the output is JSON Lines") == is_misleading


@pytest.mark.parametrize(
    "name, content",
    [("a.csv", "id,text\n1,a\n,\n\n2,b\n"), ("a.jsonl", '{"text": "a"}\n\n \n{"text": "b"}\n')],
    ids=["csv", "jsonl"],
)
def test_blank_rows_that_shift_those_of_an_array_are_counted(name, content, capsys):
    Path(name).write_text(content)
    assert main(["embed", "model", name, "-o", "out.jsonl"]) == 0 and not capsys.readouterr().err
    assert main(["embed", "model", name, "-o", "out.npy"]) == 0 and len(np.load("out.npy")) == 2
    assert capsys.readouterr().err.count("2 blank rows were skipped") == 1


def test_an_old_file_survives_a_write_that_fails():
    Path("old").write_text("kept")
    Path("in.txt").write_text("word\n" * 10_000)
    with start("in.txt", "-o", "old", prefix=["sh", "-c", 'ulimit -f 100 && exec "$@"', "sh"]) as process:
        assert process.stderr.read().endswith(b"jax-ops: error: old: File too large\n") and process.wait() == 2
    assert Path("old").read_text() == "kept" and sorted(os.listdir()) == ["in.txt", "old"]


def test_a_full_disk_behind_standard_output_is_one_line():
    with open("/dev/full", "wb") as full, start("in.txt", stdout=full) as process:
        assert process.stderr.read() == b"jax-ops: error: No space left on device\n" and process.wait() == 2


def test_a_closed_pipe_ends_the_command_quietly():
    Path("in.txt").write_text("word\n" * 50_000)
    with start("in.txt", stdout=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["embedding"][0] == 4
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 128 + signal.SIGPIPE
