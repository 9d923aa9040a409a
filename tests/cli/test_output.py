import os
import stat
from pathlib import Path

import pytest

from cw_core.cli.output import write_with_backup
from cw_core.errors import InputError
from cw_core.files import validate_writable, write_atomically
from tests.cli.conftest import limit_file_size

PATH = Path("out.svg")


@pytest.mark.parametrize("write", [write_atomically, write_with_backup])
def test_full_disk_leaves_the_earlier_file_and_nothing_else(write):
    PATH.write_bytes(b"earlier")
    with pytest.raises(InputError, match=r"Cannot write out\.svg"), limit_file_size(10):
        write(PATH, bytes(100))
    assert PATH.read_bytes() == b"earlier"
    assert set(Path().iterdir()) == {PATH, Path("seven.png")}


def test_symlink_is_followed_and_its_target_is_backed_up_with_its_mode():
    Path("target.svg").write_bytes(b"earlier")
    Path("target.svg").chmod(0o640)
    PATH.symlink_to("target.svg")
    write_with_backup(PATH, b"new")
    assert PATH.is_symlink() and PATH.read_bytes() == b"new"
    assert stat.S_IMODE(PATH.stat().st_mode) == 0o640
    assert Path("target.2.svg").read_bytes() == b"earlier"


@pytest.mark.parametrize("name", ["absent/a.svg", "seven.png/a.svg", "x" * 300, "loop", "pipe"])
def test_invalid_destination_is_rejected_by_name(name):
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=Path(name).name):
        validate_writable(Path(name))
