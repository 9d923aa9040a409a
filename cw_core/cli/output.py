"""Output that the commands share: notes, and files that never overwrite a user's data."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from cw_core.errors import InputError
from cw_core.files import report_write_errors, stage_file, validate_writable
from cw_core.locations import find_unused_path
lazy from cw_core.evaluation.stored_results import StoredResults


def print_notes(*notes: str) -> None:
    """Print the non-empty `notes` to standard error, so that standard output has only results."""
    for note in filter(None, notes):
        print(note, file=sys.stderr)


def report_stored_results(stored: StoredResults) -> None:
    """Print the origin of `stored`, or raise InputError if they do not satisfy the request."""
    if stored.mismatches:
        raise InputError(stored.message)
    print(stored.message)


def validate_results_path(path: Path) -> None:
    """Raise InputError unless `path` can be created or exists. It may be read-only."""
    if not path.is_file():
        validate_writable(path)


def validate_distinct_paths(paths: Mapping[str, Path | None]) -> None:
    """Raise InputError if two of the output `paths`, which are keyed by option, are one file."""
    options_by_file: dict[str, str] = {}
    for option, path in paths.items():
        if path and (other := options_by_file.setdefault(os.path.realpath(path), option)) != option:
            raise InputError(f"{option} must differ from {other}, got {path} for both.")


def write_with_backup(
    path: Path, contents: bytes, is_disposable: Callable[[bytes], bool] = lambda _: False
) -> None:
    """Write `contents` to `path` atomically, keeping an existing file under a numbered name.

    Args:
        path: the destination. A symlink is followed.
        contents: an existing file with these contents is left unchanged.
        is_disposable: receives an existing file's contents, and returns true to skip the backup.
    """
    with report_write_errors(path):
        if path.is_file() and path.read_bytes() == contents:
            return
    with stage_file(path, contents):
        if path.exists() and not is_disposable(path.read_bytes()):
            existing_path = path.resolve()
            backup_path = existing_path.rename(find_unused_path(existing_path))
            print_notes(f"The earlier {existing_path.name} is now {backup_path.name}.")
