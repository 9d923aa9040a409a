"""Byte strings that outlive the server, in a directory of bounded size.

The cache is optional: a file that is corrupt or cannot be read or written counts as a miss.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

import cw_core
from cw_core.engine.device import select_device
from cw_core.errors import InputError
from cw_core.files import write_atomically
from cw_core.locations import APP_ROOT

MAX_DISK_BYTES = 100 * 2**20
_SUFFIX = ".cw-cache"  # no other file in the directory is ever deleted
_CHECKSUM_LENGTH = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    if directory := os.environ.get("CW_CACHE"):
        return Path(directory).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cw-explorer").expanduser()


@cache
def _compute_code_digest() -> str:
    """Hash the source of the library and the pages, which covers the solver's version too."""
    directories = Path(cw_core.__file__).parent, APP_ROOT / "pages"
    files = sorted(file for directory in directories for file in directory.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _get_path(key: object) -> Path:
    text = repr((key, _compute_code_digest(), torch.__version__, select_device()))
    return get_cache_directory() / f"{hashlib.sha256(text.encode()).hexdigest()}{_SUFFIX}"


def read_cached_bytes(key: object) -> bytes | None:
    """Return the value that this version of the code stored under `repr(key)`, if there is one."""
    try:
        contents = (path := _get_path(key)).read_bytes()
    except OSError, RuntimeError:  # the latter if the user has no home directory
        return None
    with suppress(OSError):
        path.touch()
    checksum, value = contents[:_CHECKSUM_LENGTH], contents[_CHECKSUM_LENGTH:]
    return value if hashlib.sha256(value).digest() == checksum else None


def write_cached_bytes(key: object, value: bytes) -> None:
    """Store `value`, and delete the least recently used files beyond `MAX_DISK_BYTES`."""
    with suppress(OSError, RuntimeError, InputError):
        (path := _get_path(key)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(value).digest() + value)
        stats = {file: file.stat() for file in path.parent.glob(f"*{_SUFFIX}")}
        byte_count = 0
        for file in sorted(stats, key=lambda file: stats[file].st_mtime_ns, reverse=True):
            byte_count += stats[file].st_size
            if byte_count > MAX_DISK_BYTES:
                file.unlink()
