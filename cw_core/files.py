"""Writing output files, so that a failed write leaves the previous file intact."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cw_core.errors import InputError


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block to an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Fix that, or choose another path."
        ) from error


def validate_writable(path: Path) -> None:
    """Raise InputError unless `write_atomically(path, ...)` is permitted. Nothing is modified.

    Call it before any slow computation. The directory of `path` must exist.
    """
    destination = Path(os.path.realpath(path))
    with report_write_errors(path):
        if not destination.parent.is_dir():
            raise InputError(f"The directory {path.parent} for {path.name} does not exist.")
        tempfile.TemporaryFile(dir=destination.parent).close()
        try:
            destination.stat()  # fails for an invalid name or a symlink loop
        except FileNotFoundError:
            return
        if not destination.is_file():
            kind = "a directory" if destination.is_dir() else "a device or pipe"
            raise InputError(f"The output path {path} is {kind}. Name a regular file.")
        destination.open("r+b").close()


@contextmanager
def stage_file(path: Path, contents: bytes) -> Iterator[None]:
    """Write `contents` to a temporary file, run the block, then rename that file to `path`.

    A symlink is followed, and an existing file's permissions are kept. After any error or
    interrupt, the temporary file is deleted.
    """
    validate_writable(path)
    destination = Path(os.path.realpath(path))
    # tempfile would create the file with mode 0600, ignoring the umask.
    temporary_path = destination.with_name(f".cw-{secrets.token_hex(8)}.tmp")
    with report_write_errors(path):
        try:
            with temporary_path.open("xb") as stream:
                stream.write(contents)
                stream.flush()
                os.fsync(stream.fileno())
            if destination.exists() and destination.stat().st_mode != temporary_path.stat().st_mode:
                shutil.copymode(destination, temporary_path)
            yield
            temporary_path.replace(destination)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, contents: bytes) -> None:
    """Create or replace `path`, or raise an InputError that names it and leave it unchanged."""
    with stage_file(path, contents):
        pass
