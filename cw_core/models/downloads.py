"""Downloading files from Hugging Face, by URIs of the form hf://OWNER/REPOSITORY[@REVISION]/FILE."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
lazy from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
lazy from tqdm import tqdm

from cw_core.errors import InputError
from cw_core.files import write_atomically

type DownloadCallback = Callable[[float], object]
# Any program that shares the download cache can move `refs/main`. For a URI without a revision,
# the commit that was first used is therefore recorded in the cache as `refs/cw-explorer/FILE`.
PIN_REF_PREFIX = "cw-explorer"


class NotOnHubError(InputError):
    """The hub responded, but the file does not exist or this user cannot access it."""


def find_cached_file(uri: str) -> Path | None:
    """Return the file's path in the download cache, or None if it is missing or incomplete."""
    file = _look_up_cache(uri)
    return file if file and _is_complete(file) else None


def download_file(
    uri: str, on_download: DownloadCallback | None = None, verify: bool = False
) -> Path:
    """Return the file's path in the download cache, downloading it if it is missing or truncated.

    Args:
        uri: hf://OWNER/REPOSITORY[@REVISION]/FILE.
        on_download: receives the completed fraction.
        verify: whether to verify the SHA-256 of a cached file too.
    """
    file = _look_up_cache(uri)
    location = _parse_uri(uri)
    if not file or not _is_complete(file) or (verify and not _has_valid_checksum(file)):
        file = _fetch_file(location, file, on_download)
    if not location["revision"]:
        _pin_revision(file, location["filename"])
    return file


def _fetch_file(
    location: dict[str, Any], corrupt_file: Path | None, on_download: DownloadCallback | None
) -> Path:
    """Download the file at `location`, in the revision of `corrupt_file` if that is given."""
    if corrupt_file:
        location = location | {"revision": _get_snapshot(corrupt_file, location["filename"]).name}
    name = f"{location['filename']} of huggingface.co/{location['repo_id']}"
    try:
        tqdm_class = _create_progress_class(on_download)
        return Path(
            hf_hub_download(**location, force_download=bool(corrupt_file), tqdm_class=tqdm_class)
        )
    except Exception as error:  # the hub's client also raises its HTTP library's errors
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403, 404):
            raise NotOnHubError(
                f"There is no {name}, or it is private. Check the name, or run `hf auth login`."
            ) from error
        failure = "could not be downloaded"
        if corrupt_file:
            failure = f"is corrupt in the download cache, and {failure} again"
        raise InputError(
            f"{name} {failure} ({type(error).__name__}). "
            "It needs an internet connection once; the MNIST and CIFAR-10 models need none."
        ) from error


def _parse_uri(uri: str) -> dict[str, Any]:
    """Return the keyword arguments that identify the file to `huggingface_hub`."""
    *parts, filename = uri.removeprefix("hf://").split("/", 2)
    repository, _, revision = "/".join(parts).partition("@")
    return {"repo_id": repository, "filename": filename, "revision": revision or None}


def _get_snapshot(file: Path, filename: str) -> Path:
    """Return the cache's directory for the commit in which `file` has the path `filename`."""
    return file.parents[filename.count("/")]


def _pin_revision(file: Path, filename: str) -> None:
    snapshot = _get_snapshot(file, filename)
    ref = snapshot.parents[1] / "refs" / PIN_REF_PREFIX / filename
    with contextlib.suppress(OSError, InputError):  # the cache may be read-only
        if not ref.exists() or ref.read_bytes() != snapshot.name.encode():
            ref.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(ref, snapshot.name.encode())


def _look_up_cache(uri: str) -> Path | None:
    location = _parse_uri(uri)
    pinned_revision = location["revision"] or f"{PIN_REF_PREFIX}/{location['filename']}"
    try:
        file = try_to_load_from_cache(**location | {"revision": pinned_revision})
        file = file or try_to_load_from_cache(**location)
    except errors.HFValidationError as error:
        raise InputError(f"{uri} is not hf://OWNER/REPOSITORY/FILE: {error}") from error
    return Path(file) if isinstance(file, str) else None


def _is_complete(file: Path) -> bool:
    """Check a safetensors file's length against its header, and any other file's checksum."""
    if file.suffix != ".safetensors":
        return _has_valid_checksum(file)
    try:
        with safe_open(file, "pt"):
            return True
    except SafetensorError:
        return False


def _has_valid_checksum(file: Path) -> bool:
    """Compare the file's SHA-256 with its blob's name. Return True if the name is not a SHA-256.

    A snapshot links to a blob that, for a large file, is named by its SHA-256. With Xet, that blob
    is itself a link, to a file that is named by a different hash, so only one link is followed.
    """
    if not file.is_symlink() or len(blob_name := file.readlink().name) != 64:
        return True
    stat = file.stat()
    return (
        _compute_sha256(file, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size))
        == blob_name
    )


@lru_cache
def _compute_sha256(file: Path, version: tuple[int, ...]) -> str:
    """Hash `file` once for each `version`, because every page view checks the weights."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _create_progress_class(on_download: DownloadCallback | None) -> Any:
    """Return a tqdm subclass that reports a non-decreasing fraction to `on_download`.

    The hub's client may create several bars, for bytes received and written, and restart one.
    """
    max_fraction = 0.0

    class CallbackProgressBar(tqdm):  # type: ignore[misc]
        def display(self, *_: Any, **__: Any) -> bool:
            nonlocal max_fraction
            if on_download and self.total:
                max_fraction = max(max_fraction, min(self.n / self.total, 1))
                on_download(max_fraction)
            return True

    return CallbackProgressBar if on_download else None
