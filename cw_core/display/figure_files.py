"""Encode matplotlib figures as PNG, SVG or PDF, in one style and byte for byte reproducibly."""

import hashlib
import io
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

lazy from matplotlib import style
lazy from matplotlib.figure import Figure

from cw_core.errors import InputError
from cw_core.files import write_atomically

type FigurePainter = Callable[[Figure], None]  # sizes an empty figure, and draws on it

FIGURE_FORMATS = ("png", "svg", "pdf")
PRINT_DPI, NOTEBOOK_DPI = 300, 100
CREATOR = "C&W Explorer"
# Text stays editable, in a font type that publishers accept, and is never parsed as mathtext.
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": CREATOR,
}
_style_lock = threading.Lock()  # matplotlib's settings are shared by all threads
# An SVG's or PDF's metadata holds the SHA-256 of the file as it is with this placeholder instead.
_CHECKSUM_PLACEHOLDER = b"sha256:" + b"0" * 64
_CHECKSUM_PATTERN = re.compile(rb"sha256:[0-9a-f]{64}")


def get_figure_format(path: Path, parameter: str = "path") -> str:
    """Return the format that the suffix of `path` names. `parameter` is for the error message."""
    if (file_format := path.suffix.lower()[1:]) not in FIGURE_FORMATS:
        raise InputError(f"{parameter} must end in .png, .svg or .pdf, got {path}.")
    return file_format


def encode_figure(paint: FigurePainter, file_format: str, dpi: int = PRINT_DPI) -> bytes:
    """Return the file of the figure that `paint` draws, whatever the caller's matplotlib style."""
    metadata: dict[str, Any] = {"Software": CREATOR}
    if file_format != "png":  # PNG's own checksums would not survive `_embed_checksum`
        date_key = "Date" if file_format == "svg" else "CreationDate"
        metadata = {"Creator": f"{CREATOR}, {_CHECKSUM_PLACEHOLDER.decode()}", date_key: None}
    buffer = io.BytesIO()
    with _style_lock, style.context(_STYLE, after_reset=True):
        paint(figure := Figure())
        figure.savefig(buffer, format=file_format, dpi=dpi, metadata=metadata)
    return buffer.getvalue() if file_format == "png" else _embed_checksum(buffer.getvalue())


def write_figure(paint: FigurePainter, path: str | os.PathLike[str]) -> None:
    """Create or replace `path`, in the format that its suffix names."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a string or a Path, got {type(path).__name__}.")
    destination = Path(path).expanduser()
    write_atomically(destination, encode_figure(paint, get_figure_format(destination)))


def _embed_checksum(contents: bytes) -> bytes:
    """Fill in the placeholder. The length is unchanged, so a PDF's byte offsets stay valid."""
    checksum = b"sha256:" + hashlib.sha256(contents).hexdigest().encode()
    return contents.replace(_CHECKSUM_PLACEHOLDER, checksum, 1)


def is_unedited_figure(contents: bytes) -> bool:
    """Return whether `contents` are, byte for byte, an SVG or PDF from `encode_figure`."""
    unsigned, checksum_count = _CHECKSUM_PATTERN.subn(_CHECKSUM_PLACEHOLDER, contents, count=1)
    return checksum_count == 1 and _embed_checksum(unsigned) == contents
