"""Reads records from CSV and TSV, as spreadsheets and scripts write them."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_ops.cli.fields import Absent, Entry, InputError, Record, find, fold, missing
from jax_ops.cli.lines import MAX_RECORD_BYTES, TOO_LARGE, Line, Lines, byte_size

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20

_NO_DELIMITER = "\x1f"


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    skips_spaces: bool  # after a delimiter


def read_table(lines: Lines, fields: Sequence[str], usual_delimiter: str, quotes: bool) -> Iterator[Entry]:
    csv.field_size_limit(MAX_RECORD_BYTES + 1)
    numbered = lines.numbered()
    header = _find_header(lines, numbered, fields, usual_delimiter)
    if header is None:
        return
    try:
        places, id_place = [find(field, header.names) or 0 for field in fields], find("id", header.names)
    except ValueError as error:
        raise lines.error(header.line, str(error)) from None
    width, has_repeated = len(header.names), False
    for row in _rows(lines, numbered, header, quotes):
        if isinstance(row, InputError):
            yield row
            continue
        number, cells = row
        if not _filled(cells) and (width > 1 or cells != [""]):  # in one column, "" is an empty field
            lines.blank_rows += 1
            continue
        if len(cells) < width or _filled(cells[width:]):
            remedy = "a field with a delimiter or a line break in it needs quotes"
            count = f"{len(cells)} fields" if len(cells) > 1 else "1 field"
            yield lines.error(number, f"has {count}, but the header has {width}; {remedy}")
            continue
        if width > 1 and cells[:width] == header.names:
            if not has_repeated:
                lines.warn(number, "repeats the header; such lines are skipped")
            has_repeated = True
            continue
        values = tuple(cells[place] for place in places)
        yield Record(number, values, Absent.ID if id_place is None else cells[id_place])


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(lines: Lines, numbered: Iterator[Line], fields: Sequence[str], usual_delimiter: str) -> _Header | None:
    """Reads up to the first line that names all the fields, which also tells the delimiter. None for no content."""
    delimiters, wanted = dict.fromkeys(usual_delimiter + DELIMITERS), set(map(fold, fields))
    above: list[tuple[int, str]] = []
    content = (line for line in numbered if line.fault or line.text.strip(DELIMITERS + " \r\n"))
    for number, line, fault in itertools.islice(content, MAX_TITLE_LINES + 1):
        if fault:
            raise fault
        for delimiter in delimiters:
            names = _split(line, delimiter)
            if wanted <= set(map(fold, names)) and _is_title(above, number, delimiter, _filled(names)):
                if above and not above[-1][1].startswith("sep="):
                    lines.warn(number, "is taken as the header, and what stands above it as a title")
                return _header(number, line, names, delimiter)
        above.append((number, line[:4096]))
    if not above:
        return None
    rows = [(number, max((_split(line, delimiter) for delimiter in delimiters), key=len)) for number, line in above]
    likeliest = (row for row, below in itertools.pairwise(rows) if 1 < _filled(row[1]) >= len(below[1]))
    number, names = next(likeliest, rows[0])
    absent = next((field for field in fields if fold(field) not in map(fold, names)), fields[0])
    raise lines.error(number, f"the header {missing(absent, names)}")


def _is_title(above: list[tuple[int, str]], header_line: int, delimiter: str, width: int) -> bool:
    """Whether these lines are no table themselves, with the field's name as a value in one of its rows."""
    is_set_apart = above and above[-1][0] < header_line - 1
    wide = sum(_filled(_split(line, delimiter)) >= max(2, width) for _, line in above)
    return not wide or bool(is_set_apart)


def _header(number: int, line: str, names: list[str], delimiter: str) -> _Header:
    is_one_column = len(names) == 1  # then a comma is part of the text, with quotes or without
    while not names[-1].strip():
        names.pop()
    return _Header(number, names, _NO_DELIMITER if is_one_column else delimiter, skips_spaces=f"{delimiter} " in line)


def _rows(
    lines: Lines, numbered: Iterator[Line], header: _Header, quotes: bool
) -> Iterator[tuple[int, list[str]] | InputError]:
    """The line on which each row starts, and its cells. A fault that may have swallowed other rows is raised."""
    start, end, size = 0, 0, 0
    tabs: set[tuple[bool, int]] = set()
    fault: InputError | None = None

    def feed() -> Iterator[str]:
        nonlocal start, end, size, fault
        for line in numbered:
            if line.fault and not line.text:  # it is too large, and its quotes are unknown
                raise line.fault
            start, end, size = start or line.number, line.number, size + byte_size(line.text)
            fault = fault or line.fault
            if size > MAX_RECORD_BYTES + 2:
                raise lines.error(start, f"{TOO_LARGE}; is a closing quote missing?")
            tabs.add((end > start, line.text.count("\t")))
            yield line.text

    remedy = "if the file does not quote its fields, give --no-quotes"
    tabs_in_a_row = len(header.names) - 1 if header.delimiter == "\t" else -1
    reader = csv.reader(
        feed(),
        delimiter=header.delimiter,
        skipinitialspace=header.skips_spaces,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        strict=True,
    )
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            misquoted = lines.error(start, f"a quoted field is not closed properly ({error}); {remedy}")
            if end > start:
                raise misquoted from None
            yield fault or misquoted
        else:
            if tabs == {(False, tabs_in_a_row), (True, tabs_in_a_row)}:
                raise lines.error(start, f"a quote joins this line to others that look like rows; {remedy}")
            yield fault or (start, cells)
        start, size, fault = 0, 0, None
        tabs.clear()
