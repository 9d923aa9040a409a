"""The examples in the docs run as written."""

import re

import pytest

from cw_core import list_models, load_samples
from cw_core.data.images import convert_to_pixels, encode_png
from cw_core.locations import APP_ROOT
from tests.pages.conftest import PageDriver


def read_code_blocks(relative_path, language):
    text = (APP_ROOT / relative_path).read_text(encoding="utf-8")
    code_blocks = re.findall(rf"```{language}\n(.*?)```", text, re.S)
    assert code_blocks, f"{relative_path} has no {language} block."
    return code_blocks


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_api_examples_run(tmp_path, digits):
    (tmp_path / "seven.png").write_bytes(encode_png(convert_to_pixels(digits[0])))
    namespace = {}
    for code in read_code_blocks("docs/api.md", "python"):
        exec(code, namespace)
    assert namespace["result"].success.all()


@pytest.mark.slow
def test_custom_model_example_runs(tmp_path, monkeypatch):
    class_names = ["daisy", "dandelion", "rose", "sunflower", "tulip"]
    model_directory = tmp_path / "my-models"
    for class_name, image in zip(class_names, load_samples("cifar10")[0], strict=False):
        (class_directory := model_directory / "flowers" / class_name).mkdir(parents=True)
        (class_directory / "1.png").write_bytes(encode_png(convert_to_pixels(image)))
    try:
        exec(read_code_blocks("docs/models.md", "python")[0], {})
    except ValueError as error:
        if "internet connection" not in str(error):
            raise
        pytest.skip(str(error))
    (model_directory / "flowers.json").write_text(read_code_blocks("docs/models.md", "json")[0])
    monkeypatch.setenv("CW_MODELS", "my-models")
    assert "flowers" in list_models()
    page = PageDriver("attack", "model=flowers&target=least-likely")
    assert re.search(r"turns “\w+” into “\w+”", page.get_text()) and not page.get_text("error")
    assert "and flowers has none" in PageDriver("distillation", "model=flowers").get_text()
    transfer_text = PageDriver("transfer", "model=flowers").get_text()
    assert "classes as flowers, and there is none" in transfer_text
