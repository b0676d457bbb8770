"""Writes a model as transformers does, or an adapter as PEFT does, in place of any that the folder holds."""

import contextlib
import json
import os
import shutil
import uuid
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jax_ops.checkpoint import files
from jax_ops.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, Companions
from jax_ops.checkpoint.hub import first_line
from jax_ops.checkpoint.reading import Source

_INDEXES = (files.INDEX, f"{files.PICKLED_WEIGHTS}.index.json")
# transformers finds each of these by its name.
_WEIGHT_FILES = (
    *(WEIGHTS, "model-?????-of-?????.safetensors", files.PICKLED_WEIGHTS, "pytorch_model-?????-of-?????.bin"),
    *(*_INDEXES, "tf_model.h5", "flax_model.msgpack"),
)
# In the metadata of weights that were saved without a tokenizer: one that lies beside them is the user's addition.
_SAVED_ALONE = "jax_ops.saved_alone"


def save(
    folder: Source, config: Mapping[str, object], tensors: Mapping[str, np.ndarray], companions: Companions
) -> None:
    folder = Path(folder).expanduser()
    settings = dict(companions.files) | {CONFIG: _as_json(config)}
    keeps_companions = not companions.files and _is_earlier_save(folder, settings[CONFIG])
    metadata = {} if companions.files else {_SAVED_ALONE: "true"}
    _replace(folder, _former_files(folder, keeps_companions), settings, WEIGHTS, tensors, metadata)
    if companions.lacking:
        message = f"saved without {', '.join(companions.lacking)}, which the folder or cache that it came from lacked"
        warnings.warn(f"{folder}: the model is {message}, so its results may not be the original's", stacklevel=3)
    if (folder / ADAPTER_CONFIG).is_file():  # it is trained work, and no part of what is replaced
        warnings.warn(f"{folder}: transformers applies the adapter of {ADAPTER_CONFIG} to this model too", stacklevel=3)


def save_adapter(
    folder: Source,
    config: Mapping[str, object],
    tensors: Mapping[str, np.ndarray],
    metadata: Mapping[str, str],
    companions: Companions,
) -> None:
    folder = Path(folder).expanduser()
    settings = dict(companions.files) | {ADAPTER_CONFIG: _as_json(config)}
    _replace(folder, [], settings, ADAPTER_WEIGHTS, tensors, metadata)
    if files.find(folder, [WEIGHTS, files.INDEX]):
        warnings.warn(f"{folder}: holds a whole model, which jax_ops reads in place of this adapter", stacklevel=3)


def _as_json(config: Mapping[str, object]) -> bytes:
    return json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"


def _replace(
    folder: Path,
    former: Iterable[str],
    settings: Mapping[str, bytes],
    weights: str,
    tensors: Mapping[str, np.ndarray],
    metadata: Mapping[str, str],
) -> None:
    """Nothing in `folder` changes until every file is whole and on the disk, and a failure after that is undone."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"cannot save the model to {folder}, which is a file")
    replacing = folder.is_dir()
    stage = (folder if replacing else folder.parent) / f".saving-{uuid.uuid4().hex}"
    stage.mkdir(parents=True)
    try:
        try:
            _write(stage, settings, weights, tensors, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {folder / weights}: {first_line(error)}") from error
        if replacing:  # file by file, because the folder may hold other things of the user's
            _swap(folder, former, stage, [weights, *settings])
        else:
            os.rename(stage, folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _write(
    stage: Path,
    settings: Mapping[str, bytes],
    weights: str,
    tensors: Mapping[str, np.ndarray],
    metadata: Mapping[str, str],
) -> None:
    for name, content in settings.items():
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / name).write_bytes(content)
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(arrays, stage / weights, metadata={"format": "pt", **metadata})
    shutil.copymode(stage / next(iter(settings)), stage / weights)  # safetensors leaves it readable by its owner only
    for name in weights, *settings:
        with open(stage / name, "rb") as file:
            os.fsync(file.fileno())


def _is_earlier_save(folder: Path, config: bytes) -> bool:
    """Whether the folder holds this very model at another step of its training, saved without a tokenizer."""
    try:
        with safetensors.safe_open(folder / WEIGHTS, framework="numpy") as weights:
            return _SAVED_ALONE in (weights.metadata() or {}) and (folder / CONFIG).read_bytes() == config
    except (OSError, safetensors.SafetensorError):
        return False


def _former_files(folder: Path, keeps_companions: bool) -> list[str]:
    """The files of the model in the folder. Without a config there is none, and a tokenizer is the new one's."""
    if not (folder / CONFIG).is_file():
        return []
    names = files.find(folder, _WEIGHT_FILES)
    for index in _INDEXES:
        names += _shards(_read_json(folder / index))
    if not keeps_companions:
        names += files.find_companions(folder, files.module_folders(_read_json(folder / files.MODULES)))
    # A linked subfolder may be another model's too.
    return [name for name in names if (folder / name).parent.resolve().is_relative_to(folder.resolve())]


def _shards(index: object) -> list[str]:
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    names = map(str, weight_map.values()) if isinstance(weight_map, dict) else []
    return [name for name in names if name.endswith((".safetensors", ".bin")) and files.is_inside(name)]


def _read_json(path: Path) -> object:
    """None for a file that is absent or broken: a broken model may be replaced too."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _swap(folder: Path, former: Iterable[str], stage: Path, new: Iterable[str]) -> None:
    """Moves the `former` files out of the folder and the `new` ones in, or else neither.

    The config leaves first and comes last, so that even a killed process leaves no mix of two models that loads.
    """
    new = sorted(new, key=lambda name: name in (CONFIG, ADAPTER_CONFIG))
    for name in new:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"cannot save {folder / name}, which is a folder")
    present = {name for name in (*former, *new) if (folder / name).is_file() or (folder / name).is_symlink()}
    leaving = sorted(present, key=lambda name: name not in (CONFIG, ADAPTER_CONFIG))
    attic = folder / f".replaced-{uuid.uuid4().hex}"  # not in the stage, so that it outlives an undoing that fails
    moves = [(folder / name, attic / name) for name in leaving] + [(stage / name, folder / name) for name in new]
    _move_all(moves)
    shutil.rmtree(attic, ignore_errors=True)
    for name in leaving:
        _remove_if_empty(folder / subfolder for subfolder in Path(name).parents[:-1])


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    begun: list[tuple[Path, Path]] = []
    made: list[Path] = []
    try:
        for source, target in moves:
            made += reversed([parent for parent in target.parents if not parent.exists()])
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        _remove_if_empty(reversed(made))
        raise


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
