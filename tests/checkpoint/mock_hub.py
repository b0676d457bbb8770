"""A hub of local folders behind `huggingface_hub`, whose own code still keeps the cache."""

import json
import shutil
import types
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.numpy
from huggingface_hub import _snapshot_download

REPO, COMMIT = "tests/tiny", "a" * 40


class MockHub:
    def __init__(self, cache, monkeypatch):
        self.online, self.downloads = True, []
        self._cache = cache / "models--tests--tiny"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", self._repo_info)
        monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", self._list_repo_tree)
        monkeypatch.setattr(_snapshot_download, "hf_hub_download", self._download)

    def publish(self, folder):
        self._folder = Path(folder)

    def fill_cache(self, *names):
        """As transformers does: file by file, with a mark for each that it asks for and the repository lacks."""
        (self._cache / "refs").mkdir(parents=True, exist_ok=True)
        (self._cache / "refs" / "main").write_text(COMMIT)
        for name in names:
            if (self._folder / name).exists():
                self._download(REPO, name)
            else:
                (self._cache / ".no_exist" / COMMIT).mkdir(parents=True, exist_ok=True)
                (self._cache / ".no_exist" / COMMIT / name).touch()

    def _connect(self):
        if not self.online:
            raise huggingface_hub.errors.OfflineModeIsEnabled("the network is down")

    def _repo_info(self, *args, **options):
        self._connect()
        return types.SimpleNamespace(sha=COMMIT)

    def _list_repo_tree(self, *args, **options):
        self._connect()
        names = [path.relative_to(self._folder).as_posix() for path in self._folder.rglob("*") if path.is_file()]
        return [huggingface_hub.RepoFile(path=name, size=1, oid="b" * 40) for name in names]

    def _download(self, repo, filename, **options):
        if not (target := self._cache / "snapshots" / COMMIT / filename).exists():
            self._connect()
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self._folder / filename, target)
            self.downloads.append(filename)
        return str(target)


def add_dense_module(folder, path="2_Dense", weights=("model.safetensors",)):
    """Lists a `Dense` module in a sentence-transformers checkpoint. Its pickles are not real: none may be opened."""
    modules = json.loads((folder / "modules.json").read_text())
    modules.insert(2, {"idx": 2, "name": "dense", "path": path, "type": "sentence_transformers.models.Dense"})
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / path).mkdir()
    (folder / path / "config.json").write_text('{"in_features": 64, "out_features": 4, "bias": false}')
    content = safetensors.numpy.save({"linear.weight": np.ones((4, 64), "f4")})
    for name in weights:
        (folder / path / name).write_bytes(content)
    return folder


def shard(folder, count=2, pattern="model-{:05}-of-00002.safetensors"):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    shards = {name: pattern.format(1 + i % count) for i, name in enumerate(weights)}
    for file in set(shards.values()):
        safetensors.numpy.save_file({name: weights[name] for name in weights if shards[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "model.safetensors").unlink()
    return folder
