"""Fetches files from the Hub, and tells one that is absent from one that is out of reach.

Files are asked for by name, as in transformers: `snapshot_download` needs a listing of the commit,
which some mirrors do not serve. huggingface_hub retries after a 429, a 5xx or a lost connection.
"""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub  # It imports its parts only when they are used.

from fnllm.errors import InputError

# Beside a repository's snapshots. huggingface_hub records a 404 only if it has the Hub's own
# headers, which some mirrors leave out.
_NOT_FOUND = ".fnllm_not_found"


def snapshot_with(name: str, revision: str | None, files: Sequence[str]) -> Path | None:
    """The snapshot of a revision, or of `main`, with one of `files` in it. None if it has none."""

    def is_cached(file: str) -> bool:
        return isinstance(
            huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str
        )

    # A cached file comes first, since it needs no network.
    paths = (_fetch(name, x, revision) for x in sorted(files, key=is_cached, reverse=True))
    return next((x.parent for x in paths if x), None)


def add_files(name: str, snapshot: Path, files: Sequence[str]) -> None:
    """Adds to a snapshot those of `files` that its commit has."""
    commit, listed = snapshot.name, _cached_listing(name, snapshot.name)

    def add(file: str) -> None:
        # The cache also knows which files do not exist, so a second start needs no more requests.
        if huggingface_hub.try_to_load_from_cache(name, file, revision=commit) is not None:
            return
        record = snapshot.parents[1] / _NOT_FOUND / commit / file
        if listed is not None:
            is_absent = file not in listed
        elif huggingface_hub.is_offline_mode():  # The user has said that the cache is all there is.
            is_absent = True
        else:
            is_absent = record.exists() and not _has_appeared(name, file, commit)
        if not is_absent and not _fetch(name, file, commit):
            with contextlib.suppress(OSError):  # The cache may be read-only.
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()

    with ThreadPoolExecutor(max(min(len(files), 16), 1)) as pool:
        attempts = {file: pool.submit(add, file) for file in files}
    for file, attempt in attempts.items():
        if isinstance(error := attempt.exception(), InputError):
            raise error
        if error:
            # When one thread loses its connection, huggingface_hub closes the client that all
            # share, under the others. Alone, this file arrives or fails for its own cause.
            add(file)


def _fetch(name: str, file: str, revision: str | None) -> Path | None:
    """None if the Hub answers "not found"."""
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:  # Any other failure, with nothing in the cache.
        cause = error.__cause__ or error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None
        remedy = "; try again, or set HF_HUB_OFFLINE=1 to use only the files in the cache"
        remedy *= not huggingface_hub.is_offline_mode()
        raise InputError(f"cannot fetch {file} ({cause}){remedy}") from error


def _has_appeared(name: str, file: str, commit: str) -> bool:
    """Asks once more, as a mirror may gain files. With no answer, its earlier 404 stands."""
    with contextlib.suppress(Exception):
        url = huggingface_hub.hf_hub_url(name, file, revision=commit)
        return bool(huggingface_hub.get_hf_file_metadata(url))
    return False


def _cached_listing(name: str, commit: str) -> set[str] | None:
    """The commit's files, if `hf download` or `snapshot_download` has listed them."""
    from huggingface_hub import errors

    try:
        return {x.path for x in huggingface_hub.get_cached_repo_tree(name, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return None
