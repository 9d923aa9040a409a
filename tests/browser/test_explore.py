"""`explore` opens the app on a model that exists only in the caller's process."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.serving import launch_chromium
from cw_core import InputError, defend, explore, launcher, load_samples
from cw_core.defences import DefendedModel
from cw_core.locations import APP_ROOT
from cw_core.models.building import build_model
from cw_core.models.cards import read_card

SCRIPT = """
    import sys
    from pages.model import Model
    from cw_core import explore, load_model, load_samples

    class LocalModel(Model):
        pass

    images, labels = (tensor[:12] for tensor in load_samples("mnist"))
    class_names = [f"digit {letter}" for letter in "ABCDEFGHIJ"]
    model = LocalModel(load_model("mnist"))
    app = explore(model, images, labels, class_names, browser=False, wait=False)
    print(app.lock.lock_file, app.url, sep="\\n", flush=True)
    sys.stdin.read()
"""
MODULE = """
    from torch import nn

    class Model(nn.Sequential):
        def forward(self, images):
            return {"logits": super().forward(images)}
"""


@pytest.mark.slow
def test_app_serves_a_scripts_model_next_to_its_own_pages_and_exits_with_it(tmp_path, monkeypatch):
    (tmp_path / "pages").mkdir()
    for name, text in {
        "main.py": SCRIPT,
        "pages/__init__.py": "",
        "pages/model.py": MODULE,
    }.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    monkeypatch.setenv("PYTHONPATH", str(APP_ROOT))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "main.py"], cwd=tmp_path, **pipes) as script:
        summary, _, lock_file, url = (script.stdout.readline().strip() for _ in range(4))
        assert "12 of 12" in summary
        with launch_chromium() as page:
            page.goto(f"{url}&target=3")
            page.get_by_text("“digit D”").first.wait_for(timeout=180_000)
        script.kill()
    deadline = time.monotonic() + 30
    while Path(lock_file).parent.exists():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_stop_ends_the_subprocess_and_deletes_its_files(mnist, digits):
    app = explore(mnist, digits[:2], browser=False, wait=False)
    app.stop()
    assert app.process.returncode == 0 and not Path(app.lock.lock_file).parent.exists()


def build_as_in_app(directory, model, images, labels=None):
    notes = launcher._write_model_files(directory, model, images, labels, None)
    return build_model(read_card(directory / "my-model.json")).model, notes


def test_numpy_images_and_all_label_encodings_are_accepted(tmp_path, mnist):
    images, labels = (tensor[:4] for tensor in load_samples("mnist"))
    for image_array, label_array in (
        ((images.numpy() - 3e-8)[::-1], labels.numpy()[::-1, None]),
        ((255 * images).round().byte().numpy(), nn.functional.one_hot(labels, 10)),
        (images.double(), [str(label) for label in labels.tolist()]),
    ):
        assert "4 of 4" in build_as_in_app(tmp_path, mnist, image_array, label_array)[1][-1]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_defended_exported_model_keeps_its_structure_and_logits(
    tmp_path, mnist, digits, is_dynamic
):
    shapes = ({0: torch.export.Dim("batch")},) if is_dynamic else None
    exported = torch.export.export(mnist, (digits[: 1 + is_dynamic],), dynamic_shapes=shapes)
    model, _ = build_as_in_app(tmp_path, defend(exported.module(), "bits:1"), digits[:3])
    assert isinstance(model, DefendedModel)
    assert torch.allclose(model(digits[:3]), mnist(digits[:3].round()), atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"images": torch.full((2, 1, 28, 28), -0.5)}, "normalisation"),
        ({"images": torch.zeros(2, 28, 28, 1)}, r"permute\(0, 3, 1, 2\)"),
        ({"labels": [1, 2, 3]}, "^labels must have one class index or name for each of 2"),
        ({"classes": ["a", "b"]}, "^classes must have a name for each of the model's 10"),
    ],
)
def test_invalid_argument_is_rejected_before_the_server_starts(mnist, digits, overrides, message):
    with pytest.raises(InputError, match=message):
        explore(mnist, **{"images": digits[:2]} | overrides)
