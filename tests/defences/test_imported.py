import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from cw_core import defend
from cw_core.defences.named import parse_defence
from cw_core.errors import InputError
from cw_core.evaluation.defence_chain import load_defence_chain

SOURCE_FILES = {
    "own/__init__.py": "from .filters import Invert, invert",
    "own/filters.py": """
from torch import nn
from own_constants import WHITE

def invert(images):
    from . import late
    return WHITE - images

class Invert(nn.Module):
    forward = staticmethod(invert)
""",
    "own/late.py": "",
    "own_constants.py": "WHITE = 1",
    "own_script.py": "raise SystemExit('usage')",
}


@pytest.fixture(autouse=True)
def _source_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own").mkdir()
    for name, source in SOURCE_FILES.items():
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("own")]:
        del sys.modules[name]


@pytest.mark.parametrize("import_path", ["own.invert", "own.filters.py:invert", "own.Invert"])
def test_defend_imports_a_function_or_class(import_path):
    images = torch.rand(2, 1, 4, 4)
    assert torch.equal(defend(nn.Identity(), import_path)(images), 1 - images)


def test_parse_defence_imports_nothing():
    with pytest.raises(InputError, match="Unknown defence"):
        parse_defence("own.invert")
    assert "own" not in sys.modules


@pytest.mark.parametrize(
    ("import_path", "expected_message"),
    [
        ("own_absent.invert", "No module named 'own_absent'"),
        ("own/filters.py:invert", "import path"),
        ("own.absent", r"own.__init__\.py"),
        ("own_constants.WHITE", "got int"),
        ("own_script.main", "SystemExit: usage"),
    ],
)
def test_invalid_import_path_raises_input_error(import_path, expected_message):
    with pytest.raises(InputError, match=expected_message):
        defend(nn.Identity(), import_path)


def test_digest_covers_exactly_the_files_that_the_defence_imports():
    for name in SOURCE_FILES:
        digest = load_defence_chain(["own.invert"]).code_digest
        Path(name).write_text(f"{SOURCE_FILES[name]}\nEDITED = True")
        is_changed = load_defence_chain(["own.invert"]).code_digest != digest
        assert is_changed == (name != "own_script.py"), name
