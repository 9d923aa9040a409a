"""Importing a card's architecture, whose module may be in the card's directory."""

import importlib
import pkgutil
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

_import_lock = threading.RLock()


def find_local_modules(architecture: str, directory: Path) -> list[Path]:
    """Return the Python files in `directory` that the import path `architecture` may depend on.

    The list is empty unless the architecture's own module or package is in `directory`.
    """
    package = _get_root_package(architecture)
    package_files = [*directory.glob(f"{package}.py"), *(directory / package).rglob("*.py")]
    if not package_files or package == "cw_core":
        return []
    return sorted({*package_files, *directory.glob("*.py")})


def instantiate_architecture(
    architecture: str, arguments: dict[str, Any], directory: Path
) -> tuple[Any, bytes]:
    """Return the network, and the concatenated source of the user's modules that define it.

    Args:
        architecture: the import path of a class or function.
        arguments: its keyword arguments.
        directory: the card's directory, which is searched first.
    """
    packages = {_get_root_package(architecture)}
    if local_modules := find_local_modules(architecture, directory):
        packages |= {path.stem for path in (*directory.glob("*.py"), *directory.glob("*/"))}
        packages -= {"cw_core", "__main__", *sys.stdlib_module_names}
    with _import_lock, _reimport_from(directory, packages) if local_modules else nullcontext():
        network = pkgutil.resolve_name(architecture.replace(".py:", ":"))(**arguments)
        return network, b"".join(file.read_bytes() for file in _find_user_source_files(packages))


@contextmanager
def _reimport_from(directory: Path, packages: set[str]) -> Iterator[None]:
    """Import `packages` from `directory`, bypassing `sys.modules`.

    Their files may have been edited, and two directories may each contain a model.py.
    """
    names = [name for name in list(sys.modules) if _get_root_package(name) in packages]
    stale_names = [name for name in names if not _is_installed(_get_root_package(name))]
    saved_modules = {name: sys.modules.pop(name) for name in stale_names}
    saved_dont_write_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # a .pyc file would hide an edit within the same second
    sys.path.insert(0, str(directory))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        sys.dont_write_bytecode = saved_dont_write_bytecode
        sys.modules.update(saved_modules)


def _find_user_source_files(packages: set[str]) -> list[Path]:
    """Return the imported files of `packages`, excluding cw_core and installed libraries."""
    user_packages = packages - {"cw_core"}
    names = sorted(name for name in list(sys.modules) if _get_root_package(name) in user_packages)
    files = [_get_module_path(name) for name in names if not _is_installed(_get_root_package(name))]
    return [file for file in files if file.is_file()]


def _get_module_path(module_name: str) -> Path:
    """Return the imported module's file, or an empty path if it has none."""
    return Path(getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or "")


def _is_installed(module_name: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(_get_module_path(module_name).parts))


def _get_root_package(import_path: str) -> str:
    return re.split("[.:]", import_path)[0]
