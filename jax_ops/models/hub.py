"""Finds the folder that holds a model: the one named, or a snapshot in the Hugging Face cache."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
        huggingface_hub.utils.validate_repo_id(source)
    except errors.HFValidationError:
        return False
    return True


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


def download(
    repo: str, revision: str | None, patterns: Sequence[str], *, spare: Sequence[str] = (), quiet: bool = False
) -> Path:
    """The snapshot's folder, with the files that match. Without a network the cache will do, even without `spare`."""
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=list(patterns), tqdm_class=_NoBar if quiet else None
        )
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repo}: the hub has no revision {revision!r} of this model") from error
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{repo}: the model is gated; ask for access, and run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(f"{repo}: no such folder, and no such model on the hub (or it is private)") from error
    except Exception as error:  # the hub's HTTP client, and so the type of its errors, differs between versions
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            needed = [pattern for pattern in patterns if pattern not in spare]
            return Path(
                huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=needed, local_files_only=True)
            )
        cause = first_line(error.__cause__ or error)
        raise CheckpointError(f"{repo}: no such folder, not in the cache, and the download failed: {cause}") from error
    return Path(folder)
