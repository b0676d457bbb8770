"""The files of one folder or hub repository. Nothing is unpickled or run."""

import json
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors

from jax_ops.checkpoint import cache_gaps, files, hub
from jax_ops.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, WEIGHTS, Companions
from jax_ops.checkpoint.hub import CheckpointError, first_line
from jax_ops.checkpoint.weights import Weights

Source = str | os.PathLike[str]

_MODULES_WITH_WEIGHTS = ("Dense", "LayerNorm", "WeightedLayerPooling", "CNN", "LSTM")


class Folder:
    """The weights are downloaded only once they are asked for."""

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self._snapshot: hub.Snapshot | None = None
        self._reported_gaps: set[str] = set()
        if hub.is_hub_id(source):
            wanted = [INDEX, ADAPTER_CONFIG, *files.DOWNLOADED_SETTINGS]
            self._snapshot = hub.Snapshot(self.name, revision, CONFIG, wanted)
            self.folder = self._snapshot.folder
        else:
            self.folder = Path(source).expanduser()
            if not self.name or not self.folder.is_dir():
                raise self.error("is a file; name its folder" if self.folder.is_file() else "no such folder")
            if revision is not None:
                raise self.error(f"is a folder, which has no revision {revision!r}")
        self.config: dict[str, Any] = self.json(CONFIG) if self._stored(CONFIG) else {}
        self.address = self.name if self._snapshot else str(self.folder.resolve())  # it holds in any directory
        self.revision = revision

    def has(self, name: str) -> bool:
        return bool(self._snapshot.has(name) if self._snapshot else self._stored(name))

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.name}: {message}")

    def file(self, name: str) -> Path | None:
        """None where the model has no such file. If it may have one that is not in the cache, the user is told."""
        path = self._path(name)
        if self._snapshot and self._snapshot.has(name):
            self._snapshot.fetch([name], quiet=True)
        if self._snapshot and self._is_gap(name):
            self._report_gap(name, self._snapshot)
        return path if path.is_file() else None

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

    def companions(self, task_settings: str) -> Companions:
        """The files to save with the model. `task_settings` names the one that its family's tasks start from."""
        try:
            modules = files.module_folders(json.loads(self._content(files.MODULES) or "[]"))
        except (ValueError, RecursionError):  # the tasks refuse such a file, and the module does not need it
            modules = {}
        # A Transformer in a folder of its own is a second copy of the weights, which training would leave behind.
        copies = [folder for folder, kind in modules.items() if kind == "Transformer"]
        folders = [folder for folder in modules if folder not in copies]
        listed = (self._snapshot and self._snapshot.listing) or frozenset()
        wanted = _without_pickled_twins(files.module_files(listed, folders))
        if self._snapshot:
            self._snapshot.fetch(wanted, quiet=True)
        names = _without_pickled_twins(files.find_companions(self.folder, folders))

        settings = [task_settings, files.TOKENIZER_CONFIG, *listed.intersection(files.SETTINGS)]
        lacking = {name for name in (*settings, *wanted) if self._is_gap(name)}
        lacking.update(f"{folder}/" for folder in copies)
        for folder, kind in modules.items():
            has_weights = f"{folder}/{WEIGHTS}" in names or f"{folder}/{files.PICKLED_WEIGHTS}" in names
            if kind in _MODULES_WITH_WEIGHTS and not has_weights:
                lacking.add(f"{folder}/{WEIGHTS}")
        return Companions(tuple((name, (self.folder / name).read_bytes()) for name in names), tuple(sorted(lacking)))

    def weights(self, prefixes: Sequence[str] = ()) -> Weights:
        """The stored arrays, under their names without whichever of `prefixes` they have.

        As in transformers, a single file counts before an index, which may be left over from an earlier model.
        """
        names = [WEIGHTS]
        self._fetch(names)
        if not self.has(WEIGHTS) and self.file(INDEX):
            shards = self.json(INDEX).get("weight_map")
            if not shards or not isinstance(shards, dict):
                raise self.error(f"{INDEX} has no weight_map")
            names = sorted({str(shard) for shard in shards.values()})
            self._fetch(filter(files.is_inside, names))
        return Weights(map(self._open, names), prefixes, self.error)

    def open_adapter(self) -> safetensors.safe_open:
        self._fetch([ADAPTER_WEIGHTS])
        return self._open(ADAPTER_WEIGHTS)

    def _fetch(self, names: Iterable[str]) -> None:
        if self._snapshot:
            self._snapshot.fetch(names)

    def _open(self, name: str) -> safetensors.safe_open:
        if (path := self._stored(name)) is None:
            if self._snapshot and self._snapshot.has(name) is not False:
                raise self._not_cached(name, self._snapshot)
            pickle = {WEIGHTS: files.PICKLED_WEIGHTS, ADAPTER_WEIGHTS: "adapter_model.bin"}.get(name)
            pickles = f"; pickled weights such as {pickle} are never loaded" if pickle else ""
            raise self.error(f"has no {name}{pickles}")
        try:
            return safetensors.safe_open(path, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise self.error(f"{name} is truncated or is not a safetensors file: {first_line(error)}") from error

    def _path(self, name: str) -> Path:
        if not files.is_inside(name):
            raise self.error(f"refers to {name}, which lies outside its folder")
        return self.folder / name

    def _stored(self, name: str) -> Path | None:
        return path if (path := self._path(name)).is_file() else None

    def _content(self, name: str) -> bytes | None:
        return path.read_bytes() if (path := self._stored(name)) else None

    def _is_gap(self, name: str) -> bool:
        """Whether the cache lacks a file that the model may have, and that could change its results."""
        if self._snapshot is None or self._stored(name) or (is_listed := self._snapshot.has(name)) is False:
            return False
        return cache_gaps.could_matter(name, bool(is_listed), self.config, self._content)

    def _report_gap(self, name: str, snapshot: hub.Snapshot) -> None:
        if snapshot.has(name) and name not in files.TOKEN_LISTS:  # tokenizer.json nearly always repeats those
            raise self._not_cached(name, snapshot)
        if name not in self._reported_gaps:
            self._reported_gaps.add(name)
            doubt = "" if snapshot.has(name) else ", which does not record whether the model has one"
            message = f"{name} is not in the cache{doubt}, so {cache_gaps.consequence(name)}"
            warnings.warn(f"{self.name}: {message}; load the model once with a network", stacklevel=2)

    def _not_cached(self, name: str, snapshot: hub.Snapshot) -> CheckpointError:
        cause = snapshot.failure or "the hub cannot be reached"
        return self.error(f"{name} is not in the cache, and the download failed: {cause}")


def _without_pickled_twins(names: Sequence[str]) -> list[str]:
    """A module's pickled weights are copied, unopened, only where it has no others."""
    twins = {name.removesuffix(WEIGHTS) + files.PICKLED_WEIGHTS for name in names if name.endswith(f"/{WEIGHTS}")}
    return [name for name in names if name not in twins]
