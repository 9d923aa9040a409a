"""An append-only CSV file of results, written by one run at a time.

It stays readable after a spreadsheet has sorted it, added columns, notes or totals, or changed its
delimiter.
"""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from filelock import lock_descriptor

from cw_core.errors import InputError
from cw_core.evaluation.results_row import ResultsRow, sanitise_text
from cw_core.files import report_write_errors, write_atomically
from cw_core.locations import find_unused_path

LAST_COLUMN = "network"  # a fixed-length digest, so a truncated row is detectable
# The columns that files of solvers before version 6 lack, and the value that each had then.
ADDED_COLUMN_DEFAULTS = {
    "quantize": "1",
    "reject_class": "",
    "defence_code": "",
    "failed_check": "",
    "decided_eps": "",
}
_DIGEST_COLUMNS = ("weights", "pixels", LAST_COLUMN)  # a user's own rows have no digest in these
_DIGEST_PATTERN = re.compile(r"h[0-9a-f]{10}")
_DELIMITERS = ",;\t|"
_MAX_HEADER_INDEX = 20  # a user may have inserted titles above the header


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


class _Record(NamedTuple):
    cells: list[str]
    line_number: int  # of its first line; a quoted cell may span several
    unterminated_line: bytes  # its text, if it is the file's last line and has no line break
    has_open_quote: bool


class ResultsFile:
    """An open results file. Create one with `open_results_file`.

    Rows are read from a copy in memory, which also reveals any change by another program.
    """

    def __init__(self, path: Path, stream: io.FileIO, columns: Sequence[str]) -> None:
        self.path, self._stream = path, stream
        self.columns, self._delimiter, self._decimal_separator = list(columns), ",", "."
        self._header_index = 0
        self._contents = self._read_stream()
        self._has_appended_rows = False
        self._unterminated_record: _Record | None = None  # unless it is a complete result
        if self._contents:
            self._read_header()

    def _read_stream(self) -> bytes:
        self._stream.seek(0)
        return self._stream.readall()

    def _iter_records(self) -> Iterator[_Record]:
        lines = self._contents.splitlines(keepends=True)
        # The extra line is an empty record, unless an open quote absorbs it.
        texts = (line.decode("utf-8-sig", "replace") for line in [*lines, b"\n"])
        reader = csv.reader(texts, delimiter=self._delimiter, skipinitialspace=True)
        line_index = 0
        try:
            for cells in reader:
                if line_index == len(lines):
                    return
                line = lines[line_index]
                yield _Record(
                    [cell.strip() for cell in cells],
                    line_index + 1,
                    b"" if line.endswith((b"\r", b"\n")) else line,
                    has_open_quote=reader.line_num > len(lines),
                )
                line_index = reader.line_num
        except csv.Error as error:
            raise InputError(
                f"Line {line_index + 1} of {self.path} is corrupt: {error}. Check its quotes."
            ) from error

    def _read_header(self) -> None:
        for self._delimiter in _DELIMITERS:
            with suppress(InputError):
                for index, record in enumerate(islice(self._iter_records(), _MAX_HEADER_INDEX)):
                    self.columns, self._header_index = [c.lower() for c in record.cells], index
                    if {"model", "weights"} <= set(self.columns):
                        return
        raise InputError(
            f"{self.path} exists and is not an evaluation results file: it has no header with the "
            "columns model and weights. Choose another --out or, if a spreadsheet saved the file, "
            "save it as “CSV UTF-8”."
        )

    def require_columns(self, columns: Sequence[str], command: str, is_stored: bool) -> None:
        """Raise InputError unless the header has each of `columns`, which `command` writes, once.

        If `is_stored`, the file is from an earlier solver and may lack `ADDED_COLUMN_DEFAULTS`.
        """
        for column in columns:
            if column not in self.columns and not (is_stored and column in ADDED_COLUMN_DEFAULTS):
                raise InputError(
                    f"{self.path} has no column {column!r}: it is not a results file of "
                    f"`{command}`, or the column was deleted. Choose another --out."
                )
            if self.columns.count(column) > 1:
                raise InputError(f"{self.path} has two columns {column!r}. Rename the added one.")

    def iter_rows(self) -> Iterator[ResultsRow]:
        """Yield every result, but not a user's own rows or a truncated last row."""
        defaults = ADDED_COLUMN_DEFAULTS | dict.fromkeys(self.columns, "")
        for record in islice(self._iter_records(), self._header_index + 1, None):
            row = ResultsRow(defaults | dict(zip(self.columns, record.cells, strict=False)))
            row.location = f"Line {record.line_number} of {self.path}"
            is_complete = len(record.cells) >= len(self.columns) and _is_result(row)
            if LAST_COLUMN in row:
                is_complete = bool(_DIGEST_PATTERN.fullmatch(row[LAST_COLUMN]))
            if record.unterminated_line and (record.has_open_quote or not is_complete):
                self._unterminated_record = record
            elif record.has_open_quote:
                raise InputError(f"{row.location} is corrupt: it has an unclosed quote. Close it.")
            elif _is_result(row):
                if "," in row.get("distance", ""):
                    self._decimal_separator = ","
                yield row

    def require_writable(self) -> None:
        if not self._stream.writable():
            raise InputError(
                f"{self.path} is read-only or open in a spreadsheet. Make it writable, or choose "
                "another --out."
            )

    def append_rows(self, rows: Iterable[Mapping[str, object]]) -> None:
        """Append all of `rows` or none, in the file's own column order and number format.

        Exhaust `iter_rows` first: it detects the decimal separator and a truncated last row.
        """
        self.require_writable()
        buffer = io.StringIO()
        writer = csv.writer(buffer, delimiter=self._delimiter)
        if not self._contents:
            writer.writerow(self.columns)
        writer.writerows(
            [self._format_cell(row.get(column)) for column in self.columns] for row in rows
        )
        new_lines = buffer.getvalue().encode()
        offset, separator = self._find_append_position(new_lines)
        contents = self._contents[:offset] + separator + new_lines
        self._raise_if_modified(contents)
        with report_write_errors(self.path):
            try:
                if offset < len(self._contents):
                    self._stream.truncate(offset)
                remaining = memoryview(contents)[offset:]
                while remaining:
                    remaining = remaining[self._stream.write(remaining) :]
                os.fsync(self._stream.fileno())
            except BaseException:  # a full disk or an interrupt must leave no partial row
                self._stream.truncate(offset)
                self._contents = self._contents[:offset]
                raise
        self._contents, self._unterminated_record, self._has_appended_rows = contents, None, True

    def _find_append_position(self, new_lines: bytes) -> tuple[int, bytes]:
        """Return the offset at which to write `new_lines`, and the bytes that must precede them.

        An unterminated last line is overwritten only if it is a truncated result. Any other may
        be the user's, and is kept.
        """
        size, closing_quote = len(self._contents), b""
        if record := self._unterminated_record:
            is_rewritten = b"\n" + record.unterminated_line in b"\n" + new_lines
            if is_rewritten or _is_result(dict(zip(self.columns, record.cells, strict=False))):
                return size - len(record.unterminated_line), b""
            closing_quote = b'"' * record.has_open_quote
        is_terminated = not size or self._contents.endswith((b"\r", b"\n"))
        return size, b"" if is_terminated else closing_quote + b"\r\n"

    def _format_cell(self, value: object) -> object:
        if isinstance(value, float):
            return "" if math.isnan(value) else str(value).replace(".", self._decimal_separator)
        return escape_formula(sanitise_text(value) if isinstance(value, str) else value)

    def verify_appended_rows(self) -> None:
        """Raise InputError if another program has changed the file since the last append."""
        if self._has_appended_rows:
            self._raise_if_modified(self._contents)

    def _raise_if_modified(self, recovery_contents: bytes) -> None:
        """If the file has changed, save `recovery_contents` beside it and raise InputError."""
        with suppress(OSError):  # it was deleted or moved
            is_same_file = os.path.samestat(self.path.stat(), os.fstat(self._stream.fileno()))
            if is_same_file and self._read_stream() == self._contents:
                return
        self._has_appended_rows = False  # one recovery file is enough
        recovery_path = find_unused_path(self.path.with_stem(f"{self.path.stem}.recovered"))
        write_atomically(recovery_path, recovery_contents)
        raise InputError(
            f"Another program changed, replaced or removed {self.path} during the run, so the run "
            f"stopped and wrote nothing more to it. All results so far are in {recovery_path}. "
            f"Resume with --out {recovery_path}, or repeat the command to redo the rows that "
            f"{self.path} lacks."
        )


def _is_result(row: Mapping[str, str]) -> bool:
    return any(_DIGEST_PATTERN.fullmatch(row.get(column, "")) for column in _DIGEST_COLUMNS)


@contextmanager
def open_results_file(path: Path, columns: Sequence[str]) -> Iterator[ResultsFile]:
    """Open and lock `path`. A new file gets the header `columns`, and is deleted if left empty."""
    is_new = not path.exists()
    with _open_stream(path) as stream:
        # Some network file systems have no locks. There, a second run is detected as a change.
        with suppress(OSError):
            if not lock_descriptor(stream.fileno(), blocking=False):  # released with the process
                raise InputError(
                    f"Another run is writing to {path}. Wait, or choose another --out."
                )
        file = ResultsFile(path, stream, columns)
        try:
            yield file
        finally:
            file.verify_appended_rows()
            if is_new and path.is_file() and not path.stat().st_size:
                stream.close()
                path.resolve().unlink()


def _open_stream(path: Path) -> io.FileIO:
    with report_write_errors(path):
        try:
            return io.FileIO(path, "a+")
        except OSError:
            if not path.is_file():
                raise
            return io.FileIO(path)  # a read-only file can still be summarised
