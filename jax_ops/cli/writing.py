"""Writes results to the open output, in its format."""

import gzip
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from jax_ops.cli.columns import Row, Vector
from jax_ops.cli.csv_output import csv_lines
from jax_ops.cli.fields import Record
from jax_ops.cli.formats import Format
from jax_ops.cli.ids import Ids
from jax_ops.cli.job import Job
from jax_ops.cli.json_output import json_lines

_GZIP_LEVEL = 1  # the digits of floats gain little from more effort


def write_results(file: BinaryIO, written: Format, results: Iterable[tuple[Record, Row]], job: Job, ids: Ids) -> None:
    rows, columns = (row for _, row in results), job.columns()
    if written.name == "parquet":
        from jax_ops.cli.parquet_output import write_parquet

        write_parquet(file, results, columns, ids, job.reject)
    elif written.name == "npy":
        [vector] = [kind for kind in columns.values() if isinstance(kind, Vector)]
        _write_npy(file, (row["embedding"] for row in rows), vector.size)
    elif written.name == "jsonl":
        _write_text(file, json_lines(rows), written.is_gzipped)
    else:
        _write_text(file, csv_lines(rows, columns, "\t" if written.name == "tsv" else ","), written.is_gzipped)


def _write_text(file: BinaryIO, lines: Iterable[str], is_gzipped: bool) -> None:
    blocks = (line.encode(errors="backslashreplace") for line in lines)  # for half a surrogate pair, that is JSON too
    if is_gzipped:
        with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as packed:
            packed.writelines(blocks)
        return
    for block in blocks:
        file.write(block)
        file.flush()  # the next result may be long in coming


def _write_npy(file: BinaryIO, vectors: Iterable[np.ndarray], size: int) -> None:
    def write_header(count: int) -> None:  # NumPy leaves room in it for the count to grow
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, size)})

    start, count = file.tell(), 0
    write_header(0)
    for vector in vectors:
        file.write(np.asarray(vector, "<f4").tobytes())
        count += 1
    end = file.tell()
    file.seek(start)
    write_header(count)
    file.seek(end)
