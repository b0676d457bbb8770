"""Reads and writes checkpoints in the layout of transformers, whatever the family. Nothing is unpickled or run."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jax_ops.models import hub
from jax_ops.models.hub import CheckpointError, first_line

Source = str | os.PathLike[str]
Companions = tuple[tuple[str, bytes], ...]  # (path, content): hashable, so a module can hold them as a static value

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# tokenizer.json stands in for these, so a cache that another library has filled may lack them.
_OLDER_TOKENIZER = ("vocab.txt", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json")
# The settings of sentence-transformers' encoder module. It reads the first of these names that has any.
SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_COMPANIONS = (
    *(*_OLDER_TOKENIZER, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"),
    *("modules.json", *SENTENCE_CONFIGS, "config_sentence_transformers.json", "[0-9]_*/config.json"),
)


def as_dtype(dtype: Any) -> np.dtype:
    """One of the three float types, from the type or its name."""
    try:
        if dtype is not None and (found := jnp.dtype(dtype)) in (jnp.float32, jnp.float16, jnp.bfloat16):
            return found
    except TypeError:
        pass
    raise ValueError(f"dtype must be float32, float16 or bfloat16, got {dtype!r}")


def _companions_in(folder: Path) -> list[str]:
    paths = (path for pattern in _COMPANIONS for path in folder.glob(pattern) if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


class Checkpoint:
    """A model's files, from a folder or a hub id. The weights are downloaded only once they are asked for."""

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self._on_hub = hub.is_hub_id(source)
        if self._on_hub:
            small_files = [_CONFIG, _INDEX, *_COMPANIONS]
            self.folder = hub.download(self.name, revision, small_files, spare=_OLDER_TOKENIZER, quiet=True)
        else:
            self.folder = Path(source).expanduser()
            if not self.name or not self.folder.is_dir():
                raise self.error("is a file; name its folder" if self.folder.is_file() else "no such folder")
            if revision is not None:
                raise self.error(f"is a folder, which has no revision {revision!r}")
        if self.file(_CONFIG) is None:
            raise self.error(f"has no {_CONFIG}")
        self.config: dict[str, Any] = self.json(_CONFIG)
        self.model_type = self.config.get("model_type")
        if not isinstance(self.model_type, str):
            raise self.error(f"{_CONFIG} has no model_type")
        if self.config.get("quantization_config"):
            raise self.error("quantization_config is not supported")

    @classmethod
    def of(cls, source: "Source | Checkpoint", revision: str | None = None) -> "Checkpoint":
        return source if isinstance(source, Checkpoint) else cls(source, revision)

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.name}: {message}")

    def file(self, name: str) -> Path | None:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise self.error(f"refers to {name}, which lies outside its folder")
        return path if (path := self.folder / name).is_file() else None

    def json(self, name: str, kind: type = dict) -> Any:
        """The content of a JSON file, which is empty where there is no such file."""
        if (path := self.file(name)) is None:
            return kind()
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise self.error(f"cannot read {name}: {first_line(error)}") from error
        if not isinstance(content, kind):
            raise self.error(f"{name} must hold a JSON {'object' if kind is dict else 'array'}")
        return content

    def companions(self) -> Companions:
        """The tokenizer's and the tasks' files, which a saved copy of the model needs too."""
        return tuple((name, (self.folder / name).read_bytes()) for name in _companions_in(self.folder))

    def weights(self, prefixes: Sequence[str] = ()) -> "Weights":
        """The stored arrays, under their names without whichever of `prefixes` they have."""
        names = [_WEIGHTS]
        if self.file(_WEIGHTS) is None and self.file(_INDEX):
            shards = self.json(_INDEX).get("weight_map")
            if not shards or not isinstance(shards, dict):
                raise self.error(f"{_INDEX} has no weight_map")
            names = sorted({str(shard) for shard in shards.values()})
        if self._on_hub and not all(map(self.file, names)):
            hub.download(self.name, self.folder.name, [_CONFIG, *names])  # the folder is named after its commit
        return Weights(self, map(self._open, names), prefixes)

    def _open(self, name: str) -> Any:
        if (path := self.file(name)) is None:
            pickles = "; pickled weights such as pytorch_model.bin are never loaded" if name == _WEIGHTS else ""
            raise self.error(f"has no {name}{pickles}")
        try:
            return safetensors.safe_open(path, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise self.error(f"{name} is truncated or is not a safetensors file: {first_line(error)}") from error


class Weights:
    """Stored arrays, read one at a time. `finish` makes sure that none was overlooked."""

    def __init__(self, checkpoint: Checkpoint, files: Iterable[Any], prefixes: Sequence[str]) -> None:
        self._error = checkpoint.error
        self._places: dict[str, tuple[Any, str]] = {}
        for file in files:
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                name = stored.removeprefix(next(filter(stored.startswith, prefixes), ""))
                name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
                if name in self._places:
                    raise self._error(f"holds the weight {name} twice")
                self._places[name] = file, stored
        self._unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise self._error(f"the weight {name} is missing")
        file, stored = self._places[name]
        return tuple(file.get_slice(stored).get_shape())

    def take(self, name: str, shape: Sequence[int], dtype: Any) -> np.ndarray:
        if (found := self.shape(name)) != tuple(shape):
            raise self._error(f"the weight {name} has shape {found}, but {_CONFIG} implies {tuple(shape)}")
        file, stored = self._places[name]
        if (kind := file.get_slice(stored).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise self._error(f"the weight {name} has the type {kind}, which is not supported")
        self._unread.discard(name)
        return file.get_tensor(stored).astype(dtype, copy=False)

    def finish(self, ignore: str = "") -> None:
        """Raises for a weight that was not taken, unless the regular expression `ignore` matches its whole name."""
        if left := sorted(name for name in self._unread if not re.fullmatch(ignore, name)):
            others = f" (nor are {len(left) - 1} more)" if left[1:] else ""
            raise self._error(f"the weight {left[0]} is not part of any model that is supported{others}")


def save(folder: Source, config: Mapping[str, Any], tensors: Mapping[str, Any], companions: Companions = ()) -> None:
    """Writes a checkpoint. Nothing in `folder` changes until every file is whole and on the disk."""
    folder = Path(folder).expanduser()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"cannot save the model to {folder}, which is a file")
    replacing = folder.is_dir()
    stage = (folder if replacing else folder.parent) / f".saving-{uuid.uuid4().hex}"
    stage.mkdir(parents=True)
    try:
        small = dict(companions) | {_CONFIG: json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"}
        for name, content in small.items():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_bytes(content)
        arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        try:
            safetensors.numpy.save_file(arrays, stage / _WEIGHTS, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {folder / _WEIGHTS}: {first_line(error)}") from error
        shutil.copymode(stage / _CONFIG, stage / _WEIGHTS)  # safetensors leaves it readable by its owner only
        names = [_WEIGHTS, *small]
        for name in names:
            with open(stage / name, "rb") as file:
                os.fsync(file.fileno())
        if replacing:  # file by file, because the folder may hold other things of the user's
            former = _companions_in(folder) if companions and (folder / _CONFIG).exists() else []
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                os.replace(stage / name, folder / name)
            for name in set(former) - set(names):  # the replaced model's settings must not pass for this one's
                (folder / name).unlink()
        else:
            os.rename(stage, folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
