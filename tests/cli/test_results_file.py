import csv
import errno
import io
import os
from pathlib import Path

import pytest

from cw_core.errors import InputError
from cw_core.evaluation.results_file import open_results_file
from tests.cli.conftest import limit_file_size, read_rows

PATH, RECOVERY_PATH = Path("r.csv"), Path("r.recovered.csv")
COLUMNS = ("model", "image", "distance", "weights", "network")
DIGEST = "h0123456789"


def create_rows(*indices):
    settings = {"model": "a,b", "weights": DIGEST, "network": DIGEST}
    return [settings | {"image": index, "distance": index + 0.5} for index in indices]


def append_images(*indices):
    with open_results_file(PATH, COLUMNS) as file:
        list(file.iter_rows())
        file.append_rows(create_rows(*indices))


def read_distances(path=PATH):
    with open_results_file(path, COLUMNS) as file:
        return [row.parse_float("distance") for row in file.iter_rows()]


def replace_file(contents):
    Path("saved.tmp").write_bytes(contents)
    Path("saved.tmp").replace(PATH)


# Each receives the contents that the editor loaded, one row before it saves.
EDITS = {
    "replaced": replace_file,
    "rewritten in place": PATH.write_bytes,
    "column added in place": lambda contents: PATH.write_bytes(contents.replace(b"\r", b",x\r")),
    "same size": lambda _: PATH.write_bytes(PATH.read_bytes().replace(b"0.5", b"0.7")),
    "moved": lambda _: PATH.rename("moved.csv"),
}


@pytest.mark.parametrize("edit_name", EDITS)
@pytest.mark.parametrize("pending_indices", [(), (2,)], ids=["after last row", "before a row"])
def test_change_during_a_run_stops_it_and_loses_neither_version(edit_name, pending_indices):
    append_images(0)
    loaded_contents = PATH.read_bytes()
    with (
        pytest.raises(InputError, match=r"r\.csv during the run.*r\.recovered\.csv"),
        open_results_file(PATH, COLUMNS) as file,
    ):
        file.append_rows(create_rows(1))
        EDITS[edit_name](loaded_contents)
        edited_files = {path: path.read_bytes() for path in Path().glob("*.csv")}
        if pending_indices:
            file.append_rows(create_rows(*pending_indices))
    assert read_distances(RECOVERY_PATH) == [index + 0.5 for index in (0, 1, *pending_indices)]
    RECOVERY_PATH.unlink()
    assert {path: path.read_bytes() for path in Path().glob("*.csv")} == edited_files


def test_new_modification_time_does_not_stop_a_run():
    with open_results_file(PATH, COLUMNS) as file:
        file.append_rows(create_rows(0))
        os.utime(PATH, (0, 0))
        file.append_rows(create_rows(1))
    assert read_distances() == [0.5, 1.5]


def test_file_system_without_locks_works_and_detects_a_second_run(monkeypatch):
    def raise_unsupported(*_, **__):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("cw_core.evaluation.results_file.lock_descriptor", raise_unsupported)
    with open_results_file(PATH, COLUMNS) as file:
        append_images(0)
        with pytest.raises(InputError, match="during the run"):
            file.append_rows(create_rows(1))
    assert (read_distances(), read_distances(RECOVERY_PATH)) == ([0.5], [1.5])


@pytest.mark.parametrize("line_terminator", ["\r\n", "\n", "\r"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("total_row", [["Total", 2, 2.0, 2, 2, ""], ["a,b", "mean", 1.0]])
def test_notes_titles_and_totals_are_kept_and_ignored(delimiter, line_terminator, total_row):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator=line_terminator).writerows(
        [
            ["My run,\nsecond; line"],
            [*COLUMNS, "my\nnote"],
            *([row[name] for name in COLUMNS] + ['5"\n\nh'] for row in create_rows(0, 1)),
            total_row,
        ]
    )
    PATH.write_bytes(contents := buffer.getvalue().rstrip("\r\n").encode())
    append_images(2)
    assert read_distances() == [0.5, 1.5, 2.5] and PATH.read_bytes().startswith(contents)


def test_row_truncated_at_any_byte_is_replaced():
    append_images(0)
    row_offset = PATH.stat().st_size
    append_images(1)
    expected = PATH.read_bytes()
    for size in range(row_offset, len(expected) - len("\r\n")):
        PATH.write_bytes(expected[:size])
        append_images(1)
        assert PATH.read_bytes() == expected


def test_unclosed_quote_is_reported_with_its_line():
    append_images(0)
    PATH.write_bytes(PATH.read_bytes() + b'"my note\r\nmore\r\n')
    with pytest.raises(InputError, match=r"Line 3 of r\.csv.*unclosed quote"):
        read_distances()


def test_full_disk_leaves_no_partial_row():
    append_images(0)
    with pytest.raises(InputError, match=r"Cannot write r\.csv"), limit_file_size(150):
        append_images(*range(1, 9))
    assert len(read_rows(PATH)) == 1 and not RECOVERY_PATH.exists()
