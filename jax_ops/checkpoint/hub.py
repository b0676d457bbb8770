"""Finds the folder that holds a model: the one named, or a snapshot in the Hugging Face cache."""

import contextlib
import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm


class CheckpointError(ValueError):
    """A model that cannot be loaded. The message is one line, and names the file, weight or option at fault."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    if not isinstance(source, str) or os.path.exists(source):
        return False
    try:
        huggingface_hub.utils.validate_repo_id(source)  # type: ignore[attr-defined]
    except errors.HFValidationError:
        return False
    return True


class _NoBar(tqdm):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


class Snapshot:
    """A model's folder in the cache. Without a network it may lack files, so ask `has` before taking one for absent.

    Attributes:
        failure: Why a download failed, if one did. No other is tried then, because each may wait for the network.
    """

    def __init__(self, repo: str, revision: str | None, needed: str, wanted: Sequence[str]) -> None:
        """Downloads the file `needed`, and if it can, those that match the patterns `wanted`."""
        self._repo, self.failure = repo, ""
        folder = self._download(revision, [needed, *wanted], quiet=True)
        if folder is None:
            with contextlib.suppress(errors.LocalEntryNotFoundError):
                folder = huggingface_hub.snapshot_download(
                    repo, revision=revision, allow_patterns=[needed], local_files_only=True
                )
        if folder is None:
            raise CheckpointError(f"{repo}: no such folder, not in the cache, and the download failed: {self.failure}")
        self.folder = Path(folder)
        self._commit = self.folder.name
        self.listing = self._read_listing()

    def has(self, name: str) -> bool | None:
        """Whether the repository has the file, or None where the cache does not record that."""
        if (self.folder / name).is_file():
            return True
        if self.listing is not None:
            return name in self.listing
        found = huggingface_hub.try_to_load_from_cache(self._repo, name, revision=self._commit)
        return False if found is huggingface_hub._CACHED_NO_EXIST else None

    def fetch(self, names: Iterable[str], *, quiet: bool = False) -> None:
        """Downloads those of the files that are not here yet, if it can."""
        missing = [name for name in names if not (self.folder / name).is_file() and self.has(name) is not False]
        if missing and not self.failure:
            self._download(self._commit, [glob.escape(name) for name in missing], quiet)

    def _read_listing(self) -> frozenset[str] | None:
        """The names of all the repository's files. The cache has them once it has seen a snapshot downloaded."""
        try:
            return frozenset(f.path for f in huggingface_hub.get_cached_repo_tree(self._repo, revision=self._commit))
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _download(self, revision: str | None, patterns: list[str], quiet: bool) -> str | None:
        repo = self._repo
        try:
            return huggingface_hub.snapshot_download(
                repo, revision=revision, allow_patterns=patterns, tqdm_class=_NoBar if quiet else None
            )
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{repo}: the hub has no revision {revision!r} of this model") from error
        except errors.GatedRepoError as error:
            raise CheckpointError(f"{repo}: the model is gated; ask for access, and run `hf auth login`") from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(f"{repo}: no such folder, and no such model on the hub (or it is private)") from error
        except Exception as error:  # the hub's HTTP client, and so the type of its errors, differs between versions
            self.failure = first_line(error.__cause__ or error)
            return None
