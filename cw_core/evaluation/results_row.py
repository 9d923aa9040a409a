"""One row of a results file, and the text of its cells."""

import math
import re
from collections.abc import Mapping

from cw_core.errors import InputError


def sanitise_text(text: str) -> str:
    """Return `text` as one line of valid Unicode, which a file name need not be."""
    return re.sub(r"[\x00-\x1f]", " ", text.encode(errors="backslashreplace").decode()).strip()


class ResultsRow(dict[str, str]):
    """The cells of one row, by column name."""

    location: str  # the line number and the path, for error messages

    def parse_float(self, column: str) -> float:
        """Return the number in `column`, or NaN if the cell is empty."""
        try:
            return float(self[column].replace(",", ".") or math.nan)
        except ValueError as error:
            raise self.create_corruption_error(column) from error

    def parse_int(self, column: str) -> int:
        value = self.parse_float(column)
        if not value.is_integer():
            raise self.create_corruption_error(column)
        return int(value)

    def create_corruption_error(self, column: str) -> InputError:
        return InputError(
            f"{self.location} is corrupt: its {column} is {self[column]!r}. "
            "Correct the cell, or delete the row."
        )

    def find_mismatched_column(self, expected: Mapping[str, object]) -> str | None:
        """Return the first column of `expected` in which this row has a different value."""
        for column, value in expected.items():
            if isinstance(value, float | int):
                is_equal = math.isclose(self.parse_float(column), value, rel_tol=1e-8)
            else:
                is_equal = self[column].lstrip("'") == sanitise_text(str(value or "")).lstrip("'")
            if not is_equal:
                return column
        return None
