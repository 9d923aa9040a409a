"""Rows of formatted cells as an aligned plain-text table."""

from collections.abc import Mapping, Sequence


def format_text_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Return `rows` in right-aligned columns, with the keys of the first row as the header."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths, strict=True)) for line in lines)


def shorten_name(name: str, max_length: int) -> str:
    """Return a class's or model's `name` as one printable line of up to `max_length` characters."""
    line = "".join(character if character.isprintable() else " " for character in name)
    return line if len(line) <= max_length else line[: max_length - 1] + "…"
