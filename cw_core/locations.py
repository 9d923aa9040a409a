"""Paths of the bundled files, and unused paths for new files."""

import os
from itertools import chain, count
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
_BUNDLE_DIRECTORY = _PACKAGE_DIRECTORY / "bundle"
# A wheel has the app inside the package, and a checkout has it next to the package.
APP_ROOT = _BUNDLE_DIRECTORY if _BUNDLE_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parent
PRETRAINED = APP_ROOT / "pretrained"


def find_unused_path(file: Path) -> Path:
    """Return the first of `file`, NAME.2.SUFFIX, NAME.3.SUFFIX… that does not exist."""
    numbered_paths = (file.with_stem(f"{file.stem}.{number}") for number in count(2))
    return next(path for path in chain([file], numbered_paths) if not os.path.lexists(path))
