"""Files as people save them give the records of the clean file, or a message with the line and the cause."""

import csv
import gzip
import io
import json
import random
import warnings

import pytest

from jax_ops.cli.fields import Absent
from jax_ops.cli.lines import MAX_RECORD_BYTES, Lines
from jax_ops.cli.records import read_records

ROWS = [("1", "Café, s’il vous plaît"), ("2", 'a "quote"; more'), ("3", "two\nlines"), ("4", "")]
CLEAN = 'id,text\n1,"Café, s’il vous plaît"\n2,"a ""quote""; more"\n3,"two\nlines"\n4,\n'


def read(name, content, fields=("text",), encoding=None, **how):
    stream = content if isinstance(content, io.IOBase) else io.BytesIO(as_bytes(content))
    return list(read_records(Lines(stream, name, encoding), fields, **how))


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def texts(*args, **how):
    return [record.values[0] for record in read(*args, **how)]


def table(rows=ROWS, header=("id", "text"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return file.getvalue()


def json_lines(rows=ROWS, names=("id", "text"), end="\n"):
    return "".join(json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) + end for row in rows)


def json_array(**layout):
    return json.dumps([{"id": id, "text": text} for id, text in ROWS], ensure_ascii=False, **layout)


SAME_AS_CLEAN = {
    "clean.csv": CLEAN,
    "UPPER.CSV": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-big-endian.csv": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf16-without-bom.csv": CLEAN.encode("utf-16-le"),
    "crlf.csv": table(lineterminator="\r\n"),
    "doubled-cr.csv": table(lineterminator="\r\r\n"),
    "old-mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "no-final-newline.csv": CLEAN[:-1],
    "semicolons.csv": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "blank-rows.csv": "\n,\n" + CLEAN.replace("\n2", "\n\n,\n  \n2") + "\n\n",
    "letter-case.csv": table(header=("ID", " Text ")),
    "spaces.csv": 'id, text\n1, "Café, s’il vous plaît"\n2, "a ""quote""; more"\n3, "two\nlines"\n4,\n',
    "more-columns.csv": table([(n, text, "x", i, "") for n, (i, text) in enumerate(ROWS)], ("", "text", "a", "id", "")),
    "clean.jsonl": json_lines(),
    "crlf-and-blanks.jsonl": json_lines(end="\r\n \r\n").encode("utf-8-sig"),
    "utf16.ndjson": json_lines().encode("utf-16"),
    "letter-case.jsonl": json_lines(names=("Id", "TEXT")),
    "standard input": json_lines().encode("utf-8-sig"),
    "array.json": json_array(),
    "indented.json": json_array(indent=2),
    "powershell.json": json_array(indent=4).replace("\n", "\r\n").encode("utf-16"),
    "an array on standard input": json_array(indent=1),
    "objects as jq prints them": "\n".join(json.dumps({"id": id, "text": text}, indent=2) for id, text in ROWS),
}
SAME_WITH_A_WARNING = {
    "ansi.csv": (CLEAN.encode("cp1252"), "line 2: is not UTF-8, so the file is read as Windows-1252"),
    "title.csv": ("Reviews, all of them\n\n" + CLEAN, "line 3: is taken as the header"),
    "padded-title.csv": ("Reviews;\n" + table(delimiter=";"), "line 2: is taken as the header"),
    "joined.csv": (table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]), "line 3: repeats the header"),
}


@pytest.mark.parametrize("name", [*SAME_AS_CLEAN, *SAME_WITH_A_WARNING])
def test_gives_the_records_of_the_clean_file(name):
    content, warning = SAME_WITH_A_WARNING.get(name) or (SAME_AS_CLEAN[name], None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [(record.id, *record.values) for record in read(name, content)] == ROWS
    assert [warning in str(each.message) for each in caught] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,x\n", "line 1: the header has no field 'text', only 'id', 'body'; --field"),
        ("a.csv", "Title\nid;body\n1;x\n", "line 2: the header has no field 'text', only 'id', 'body'"),
        ("a.csv", "id,kind,body\n1,text,x\n2,text,y\n", "line 1: the header has no field 'text'"),
        ("a.csv", "text,text\nx,y\n", "line 1: has 2 fields called 'text'"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: has 3 fields, but the header has 2"),
        ("a.csv", "text,id\nbroken\nline,1\n", "line 2: has 1 field, but the header has 2"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', "line 3: a quoted field is not closed"),
        ("a.tsv", 'id\ttext\n1\t"Hi" he said\n', "line 2: a quoted field .* --no-quotes"),
        ("a.tsv", 'id\ttext\n1\t"open\n2\t5 inches"\n', "line 2: a quote joins this line .* --no-quotes"),
        ("a.txt", "café\n".encode() + "café\n".encode("cp1252"), "line 2: is not valid utf-8; .* --encoding"),
        ("a.txt", b"a\n" * 50_000 + b"b\0\n", "line 50001: has a NUL byte"),
        ("a.txt", "ok\nПривет, мир\n".encode("cp1251"), "line 2: is neither UTF-8 nor Windows-1252"),
        ("a.txt", "こんにちは\n".encode("shift-jis"), "line 1: .* --encoding"),
        ("a.txt", "one\ntwo\n".encode("utf-16")[:-3], "line 2: is not valid utf-16"),
        ("a.gz", gzip.compress(b"text", mtime=0), "line 1: has a NUL byte"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n', "line 3: is not JSON"),
        ("a.json", '[\n{"text": "a"},\n[1]]', "line 3: holds an array"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: is not JSON: the array needs"),
        ("a.json", '[\n{"text": "a"},\n{"text":\n}]', "line 4: is not JSON: Expecting value"),
        ("a.json", '[\n{"text": "a"},\n{"text": "cut', "line 3: is not JSON: Unterminated"),
        ("a.json", '[\n{"text": "é"},\n{\n"text": "'.encode() + b'\xe9"}]', "line 4: is not valid utf-8"),
        ("a.json", "[" * 200_000, "line 1: the JSON is nested too deeply"),
        ("a.jsonl", '{"body": "a"}', "line 1: has no field 'text', only 'body'"),
        ("a.jsonl", '{"text": null}', "line 1: the field 'text' must be a string, but is null"),
        ("a.jsonl", '{"text": NaN}', "line 1: the field 'text' must be a string, but is NaN"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: has 2 fields called 'text'"),
        ("a.jsonl", '{"text": "a", "id": NaN}', "line 1: the id holds nan"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 200_000, "line 2: the JSON is nested too deeply"),
        ("a.jsonl", '{"text": "a", "id": ' + "[" * 99 + "]" * 99 + "}", "line 1: the JSON is nested too deeply"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_what_is_ambiguous_or_broken_names_the_line_and_the_cause(name, content, message):
    with pytest.raises(ValueError, match=f"^{name}, {message}"):
        read(name, content)


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, as a pipe may."""

    def read(self, size):
        return super().read(min(size, 2 + self.tell() % 7))


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_where_a_pipe_cuts_the_bytes_does_not_matter(name):
    assert [(record.id, *record.values) for record in read(name, Trickle(as_bytes(SAME_AS_CLEAN[name])))] == ROWS


def test_an_array_is_read_a_member_at_a_time():
    stream = io.BytesIO(json.dumps([{"text": f"text {n}"} for n in range(50_000)], indent=1).encode())
    records = read_records(Lines(stream, "a.json"), ["text"])
    assert next(records).line == 2 and stream.tell() < 100_000
    assert [record.values for record in records] == [(f"text {n}",) for n in range(1, 50_000)]


def test_the_remedies_that_the_messages_name_work():
    assert texts("a.tsv", 'id\ttext\n1\t"open\n2\t5 inches"\n', quotes=False) == ['"open', '5 inches"']
    assert texts("a.txt", "Привет\n".encode("cp1251"), encoding="cp1251") == ["Привет"]
    assert texts("standard input", "{not JSON}\n", format="text") == ["{not JSON}"]
    assert texts("standard input", "id,body\n1,x\n", ("body",), renamed=True) == ["x"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a\n\n b \n", ["a", "", " b "]),
        ("a\r\n\r\nb", ["a", "", "b"]),
        ("a\r\rb\r", ["a", "", "b"]),
        ("a\rb\x0cc\u2028d\x85e\nf\n", ["a\rb\x0cc\u2028d\x85e", "f"]),
        ("", []),
        ("\ufeff", []),
    ],
)
def test_plain_text_has_one_record_for_each_line(content, expected):
    assert read("a.txt", content) == [(n, (text,), Absent.ID) for n, text in enumerate(expected, 1)]


def test_a_table_of_one_column_keeps_its_commas_and_empty_fields():
    assert texts("a.csv", 'text\na, b; c\n\n""\n"d, e"\n') == ["a, b; c", "", "d, e"]


@pytest.mark.parametrize(("name", "content"), [("standard input", CLEAN), ("a.txt", json_lines())], ids=["csv", "json"])
def test_structure_that_is_read_as_plain_text_gets_a_warning(name, content):
    with pytest.warns(UserWarning, match="line 1: looks like .* --format"):
        read(name, content)


def test_pairs_are_found_by_name_and_need_no_format():
    assert read("standard input", "Passage\tQuery\np\tq\n", ("query", "passage")) == [(2, ("q", "p"), Absent.ID)]


class Endless(io.RawIOBase):
    def __init__(self, start, filler):
        self.start, self.filler, self.served = start, filler, 0

    def readable(self):
        return True

    def readinto(self, buffer):
        buffer[:] = (self.start + self.filler * (len(buffer) // len(self.filler) + 1))[: len(buffer)]
        self.start, self.served = b"", self.served + len(buffer)
        return len(buffer)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.txt", b"fine\n", b"x"),
        ("a.jsonl", b'{"text": "fine"}\n{"text": "', b"x"),
        ("a.csv", b'id,text\n1,"', b"x" * 1023 + b"\n"),
    ],
    ids=["text", "jsonl", "open-quote"],
)
def test_a_record_over_16_mb_is_refused_without_reading_on(name, start, filler):
    stream = Endless(start, filler)
    with pytest.raises(ValueError, match="line 2: the record is larger than 16 MB"):
        read(name, stream)
    assert stream.served < 1.1 * MAX_RECORD_BYTES


def test_the_limit_counts_bytes_and_admits_a_record_just_under_it():
    text = "é" * (MAX_RECORD_BYTES // 2 - 2)
    assert texts("a.csv", f'text\n"{text}"\n') == [text]
    with pytest.raises(ValueError, match="line 1: the record is larger"):
        read("a.txt", text + "ééé")


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_csv_module_writes_is_read_back(seed):
    rng = random.Random(seed)
    rows = [(str(i), "".join(rng.choices("ab é€,;|\"'\n\\", k=rng.randrange(8)))) for i in range(30)]
    dialect = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n"])}
    content = table(rows, **dialect).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    assert [(record.id, *record.values) for record in read("a.csv", content)] == rows
