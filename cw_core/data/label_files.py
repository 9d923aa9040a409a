"""Reading a CSV file that gives a label for each file name in a directory of images."""

import csv
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cw_core.data.decoding import IMAGE_SUFFIXES
from cw_core.errors import InputError

DELIMITERS = ",;\t| "
# Headers of the label column, without case or separators. An earlier one takes precedence, since
# "target" next to "label" is an attack's target.
LABEL_HEADERS = (
    *("truelabel", "trueclass", "groundtruth", "label", "labels", "labelid", "labelindex"),
    *("classindex", "classid", "class", "classname", "category", "predictionstring", "target"),
)

type _Table = dict[int, dict[int, str]]  # the non-empty cells, by line number and column index
type _ImageIndex = dict[str, list[int]]  # image indices by `_ImageName.key`


class _ImageName(NamedTuple):
    """A file name without case, which may lack its directories and its suffix."""

    parents: tuple[str, ...]  # innermost first
    stem: str
    suffix: str

    @property
    def key(self) -> str:
        return self.stem.lstrip("0") or self.stem[:1]  # spreadsheets drop leading zeros


def read_labels_file(
    file: Path, directory: Path, image_files: Sequence[Path]
) -> tuple[list[str | None], list[str]]:
    """Return the label of each image as text, or None if it has none, and notes for the user.

    Args:
        file: a table with a column of file names and a column of labels. If it has further
            columns, a header must name the label column.
        directory: contains the images.
        image_files: paths relative to `directory`.
    """
    names = [_parse_name(image_file.as_posix()) for image_file in image_files]
    image_index: _ImageIndex = defaultdict(list)
    for index, name in enumerate(names):
        image_index[name.key].append(index)
    table, rows = _read_table(file, image_index)
    if not rows:
        raise InputError(
            f"{file} labels none of the images in {directory}. Each line needs a file name and a "
            f"label, as in: {image_files[0].as_posix()},3"
        )
    name_column, label_column = _find_columns(file, table, rows, image_index)

    directory_name = _parse_name(f"{directory.resolve().name}/_").parents
    candidates = defaultdict(list)  # for each image: the match score, the line and the label
    absent_names = []
    for line, row in table.items():
        if name_column not in row or label_column not in row or _get_header_column(row) is not None:
            continue
        name = _parse_name(row[name_column])
        scores = {
            index: score
            for index in image_index.get(name.key, ())
            if (score := _score_match(name, names[index], directory_name))
        }
        best_indices = [index for index in scores if scores[index] == max(scores.values())]
        if len(best_indices) > 1:
            paths = " or ".join(image_files[index].as_posix() for index in best_indices[:2])
            raise InputError(f"{file}, line {line}: {row[name_column]!r} could be {paths}.")
        for index in best_indices:
            label = _parse_label(row[label_column], f"{file}, line {line}")
            candidates[index].append((scores[index], line, label))
        absent_names += [row[name_column]] * (not scores and line > min(rows))

    labels: list[str | None] = [None] * len(names)
    for index, matches in candidates.items():
        best_score, best_line, labels[index] = max(matches)
        for score, line, label in matches:
            if score == best_score and label != labels[index]:
                raise InputError(
                    f"{file} gives {image_files[index].as_posix()} two labels: {label!r} on line "
                    f"{line}, and {labels[index]!r} on line {best_line}. Remove one."
                )
    notes = []
    if absent_names:
        notes.append(
            f"Named in {file.name}, but not in {directory}: {len(absent_names):,}, "
            f"such as {absent_names[0]}."
        )
    return labels, notes


def _read_table(file: Path, image_index: _ImageIndex) -> tuple[_Table, _Table]:
    """Parse `file` with the delimiter that pairs the most image names with another cell.

    Return all rows, and those that contain an image's name.
    """
    try:
        contents = file.read_bytes()
        text = contents.decode(json.detect_encoding(contents), "replace")
        tables = [_parse_table(text, delimiter) for delimiter in DELIMITERS if delimiter in text]
    except (OSError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"The labels file {file} cannot be read as CSV: {cause}.") from error

    def select_image_rows(table: _Table) -> _Table:
        return {
            line: row
            for line, row in table.items()
            if len(row) > 1 and any(_parse_name(cell).key in image_index for cell in row.values())
        }

    pairs = ((table, select_image_rows(table)) for table in tables)
    return max(pairs, key=lambda pair: len(pair[1]), default=({}, {}))


def _parse_table(text: str, delimiter: str) -> _Table:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    numbered_rows = ((reader.line_num, row) for row in reader)
    return {
        line: {column: cell.strip() for column, cell in enumerate(row) if cell.strip()}
        for line, row in numbered_rows
    }


def _find_columns(
    file: Path, table: _Table, image_rows: _Table, image_index: _ImageIndex
) -> tuple[int, int]:
    """Return the indices of the column of file names and of the column of labels."""
    preamble = (row for line, row in table.items() if line < min(image_rows) and len(row) > 1)
    header = next((row for row in preamble if _get_header_column(row) is not None), {})
    label_column = _get_header_column(header)
    columns = sorted({column for row in image_rows.values() for column in row} - {label_column})

    def score_name_column(column: int) -> tuple[bool, int, bool]:
        """Prefer names with a suffix to numbers, and a named column to an unnamed row index."""
        names = {_parse_name(row[column]) for row in image_rows.values() if column in row}
        matches = [name for name in names if name.key in image_index]
        has_suffix = any(name.suffix for name in matches)
        return has_suffix, len(matches) * (not header or column in header), column in header

    name_column = max(columns, key=score_name_column)  # the first, in a tie
    if label_column is not None:
        return name_column, label_column
    columns.remove(name_column)
    if len(columns) > 1:
        line, row = next(iter(image_rows.items()))
        raise InputError(
            f"{file} has {len(columns)} columns that could be the labels: line {line} is "
            f'{list(row.values())}. Add a header that names one of them "label".'
        )
    return name_column, columns[0]


def _get_header_column(row: dict[int, str]) -> int | None:
    """Return the index of the label column if `row` is a header that names it."""
    columns = {re.sub(r"[\W_]", "", cell.casefold()): column for column, cell in row.items()}
    return next((columns[header] for header in LABEL_HEADERS if header in columns), None)


def _parse_name(text: str) -> _ImageName:
    *parents, name = unicodedata.normalize("NFC", text).casefold().replace("\\", "/").split("/")
    stem, dot, extension = name.rpartition(".")
    suffix = dot + extension if dot + extension in IMAGE_SUFFIXES else ""
    parents = [parent for parent in reversed(parents) if parent != "."]
    return _ImageName(tuple(parents), stem if suffix else name, suffix)


def _score_match(
    name: _ImageName, image: _ImageName, directory_name: tuple[str, ...]
) -> tuple[int, bool, bool] | None:
    """Rank how exactly `name` identifies `image`. Return None if it is in another subdirectory."""
    if name.parents[: len(image.parents)] != image.parents[: len(name.parents)]:
        return None
    parent_pairs = zip(name.parents, image.parents + directory_name, strict=False)
    common_parent_count = sum(first == second for first, second in parent_pairs)
    return common_parent_count, name.stem == image.stem, name.suffix == image.suffix


def _parse_label(cell: str, location: str) -> str:
    """Return a number as an integer, an ImageNet synset without its boxes, or else `cell`."""
    if match := re.match(r"(n\d{8}) \d", cell):
        return match[1]
    if re.fullmatch(r"\d{1,3}[.,\s]\d{3}", cell):
        raise InputError(
            f"{location}: the label {cell!r} could have decimals or a thousands separator. "
            "Write it as a plain integer."
        )
    if not re.fullmatch(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?", cell):
        return cell
    if not (number := float(cell.replace(",", "."))).is_integer():
        raise InputError(f"{location}: the label {cell!r} is not an integer class index.")
    if cell.isdecimal():
        return cell
    return f"{number:.0f}".replace("-", "−")  # class names ignore a hyphen
