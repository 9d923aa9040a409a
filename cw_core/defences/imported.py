"""A user's defence, selected by import path, and the source code that defines it.

Importing runs code. Never pass text from a URL or from a visitor to this module.
"""

import ast
import inspect
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torch import nn

from cw_core.defences.adapters import DefenceFunction
from cw_core.defences.named import DEFENCES
from cw_core.errors import InputError

_IMPORT_PATH_PATTERN = re.compile(r".+[.:][^\W\d]\w*")  # lenient, for a specific error message


def is_import_path(text: str) -> bool:
    """Return whether `text` resembles MODULE.NAME or MODULE:NAME, and is no built-in defence."""
    is_built_in = text.partition(":")[0].lower() in DEFENCES
    return not is_built_in and bool(_IMPORT_PATH_PATTERN.fullmatch(text))


def import_defence(import_path: str) -> DefenceFunction:
    """Return the callable at `import_path`, or for a class an instance with default arguments."""
    try:
        function = pkgutil.resolve_name(import_path.replace(".py:", ":"))
        if isinstance(function, type):
            function = function()
            if isinstance(function, nn.Module):
                function.eval()
    except (Exception, SystemExit) as error:  # the module is the user's code
        module_file = getattr(sys.modules.get(_split_path(import_path)[0]), "__file__", None)
        remedy = (
            f"Its module was imported from {module_file}."
            if module_file
            else "Name MODULE.FUNCTION, where MODULE.py is on Python's import path. For "
            "cw-explorer, that includes the working directory."
        )
        raise InputError(
            f"The defence {import_path!r} cannot be loaded: {type(error).__name__}: {error}. "
            f"{remedy}"
        ) from error
    if not callable(function):
        raise InputError(
            f"The defence {import_path!r} must be a function from images to images, "
            f"got {type(function).__name__}."
        )
    return function  # type: ignore[no-any-return]


def read_source_code(import_path: str, function: DefenceFunction) -> list[bytes]:
    """Return the source files behind `function`, which `import_defence(import_path)` returned.

    Import statements are followed transitively, but not into installed libraries or cw_core.
    """
    parts = _split_path(import_path)
    modules = [sys.modules.get(".".join(parts[:length])) for length in range(1, len(parts) + 1)]
    modules.append(inspect.getmodule(function))
    pending = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    user_roots = [root for entry in sys.path if not _is_installed(root := Path(entry).resolve())]
    source_by_file: dict[Path, bytes] = {}
    while pending:
        if (file := pending.pop().resolve()) not in source_by_file and file.is_file():
            source_by_file[file] = file.read_bytes()
            if not _is_installed(file):
                with suppress(SyntaxError):  # an extension module, or a file that is never run
                    pending += _iter_import_candidates(file, source_by_file[file], user_roots)
    return sorted(source_by_file.values())


def _iter_import_candidates(file: Path, source: bytes, roots: list[Path]) -> Iterator[Path]:
    """Yield every path below `roots` that an import statement in `source` could load."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        prefix, level = [], 0
        if isinstance(node, ast.ImportFrom):
            prefix, level = node.module.split(".") if node.module else [], node.level
        for alias in node.names:
            parts = [*prefix, *alias.name.split(".")]
            if parts[0] == "cw_core":
                continue
            for path in file.parents[level - 1 : level] if level else roots:
                for part in parts:
                    path /= part
                    yield from (path.with_suffix(".py"), path / "__init__.py")


def _is_installed(path: Path) -> bool:
    is_standard = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return is_standard or bool({"site-packages", "dist-packages"} & set(path.parts))


def _split_path(import_path: str) -> list[str]:
    return re.split("[.:]", import_path)
