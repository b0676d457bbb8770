"""Chooses the format of the output."""

import argparse
import importlib
import os
import warnings
from typing import NamedTuple

from jax_ops.cli.extras import needing_pyarrow

_TEXT_FORMATS = ("jsonl", "csv", "tsv")
OUTPUT_FORMATS = (*_TEXT_FORMATS, "parquet", "npy", "gzip", *(f"{name}.gz" for name in _TEXT_FORMATS))

_EXTENSIONS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet", ".npy": "npy"}
# A reader would take a file of such a name for a format that we do not write.
_FOREIGN = (".npz", ".arrow", ".feather", ".h5", ".pkl", ".pt", ".safetensors", ".xlsx", ".bz2", ".xz", ".zst", ".zip")


class Format(NamedTuple):
    name: str
    is_gzipped: bool

    @property
    def has_id_column(self) -> bool:
        return self.name not in ("jsonl", "npy")

    @property
    def is_text(self) -> bool:
        return self.name in _TEXT_FORMATS and not self.is_gzipped


def choose_format(options: argparse.Namespace) -> Format:
    """By `--output-format`, or else by the output's name."""
    path, chosen = options.output or "", options.output_format
    is_named_gzip = path.lower().endswith(".gz")
    extension = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if chosen in (None, "gzip"):
        written = Format(_EXTENSIONS.get(extension, "jsonl"), is_named_gzip or chosen == "gzip")
        if extension in _FOREIGN:
            warnings.warn(f"{path}: the output is JSON Lines, not {extension}; .jsonl says so", stacklevel=1)
    else:
        written = Format(chosen.removesuffix(".gz"), chosen.endswith(".gz"))
        if is_named_gzip and written.is_text:
            warnings.warn(f"{path}: the output is not compressed; --output-format {chosen}.gz is", stacklevel=1)

    name = path or "standard output"
    if written.is_gzipped and written.name not in _TEXT_FORMATS:
        raise ValueError(f"{name}: gzip is for {', '.join(_TEXT_FORMATS)}; readers of {written.name} do not unpack it")
    if written.name == "npy" and options.command != "embed":
        raise ValueError(f"{name}: only embed writes .npy; {options.command} writes JSON Lines, CSV or Parquet")
    if written.name == "npy" and options.skip_bad:
        raise ValueError(f"{name}: --skip-bad is refused with .npy, whose rows have no ids; .parquet has them")
    if written.name == "parquet":
        with needing_pyarrow(name):
            importlib.import_module("pyarrow.parquet")
    return written
