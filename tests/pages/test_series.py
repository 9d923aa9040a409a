"""The series of previews that the browser shows during a drag of κ or c."""

import json
import time
import zlib
from dataclasses import replace

import pytest
import torch
from torch import nn

from cw_core.experiments.kappa_continuation import iter_kappa_continuation
from cw_core.experiments.preview import iter_preview_attacks, run_preview_attack
from pages.attack import series, viewer


def test_continuation_has_true_margins_and_is_near_the_optimum_of_a_linear_model():
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2))
    model[1].weight.data = 0.05 * torch.randn(2, 3 * 32 * 32, generator=generator)
    model[1].bias.data = torch.tensor([3.0, 0.0]) - 0.5 * model[1].weight.data.sum(1)
    image, kappas = torch.full((1, 3, 32, 32), 128 / 255), [index / 4 for index in range(41)]
    initial_margin, slope = model(image).diff().item(), model[1].weight.diff(dim=0).norm().item()
    results = iter_kappa_continuation(model, image, kappas, targets=1)
    for kappa, result in zip(kappas, results, strict=True):
        assert result.success and result.kappa == kappa
        assert kappa <= result.margin == pytest.approx(model(result.adversarial).diff().item())
        assert 1 <= result.distance / ((kappa - initial_margin) / slope) < 1.35


@pytest.mark.parametrize(("name", "values"), [("kappa", [0, 20]), ("c", [0.01, 0.02, 100])])
def test_batched_previews_agree_with_single_ones(mnist, digits, name, values):
    image = digits[:1]
    reference = run_preview_attack(mnist, image, None, targets=3)
    results = iter_preview_attacks(mnist, image, reference, name, values, targets=3)
    for value, result in zip(values, results, strict=True):
        expected = run_preview_attack(mnist, image, reference, targets=3, **{name: value})
        assert bool(result) == bool(expected)
        assert result.delta.norm() == pytest.approx(float(expected.delta.norm()), rel=0.1)


@pytest.fixture
def settings(open_page, monkeypatch):
    """The settings of an Attack page, whose series have two options."""
    captured = []
    monkeypatch.setattr(
        viewer,
        "build_sliders",
        lambda *args: captured.append(args[0]) or series.build_sliders(*args),
    )
    open_page("attack", "model=mnist&image=0&target=3")
    monkeypatch.setattr(series, "_list_series_options", lambda *_: ["0", "10"])
    return captured[0]


def test_series_id_changes_with_every_setting_but_the_sliders_own(settings):
    def get_series_id(**changes):
        return series.build_sliders(replace(settings, **changes), False)[0].series_id

    assert get_series_id() == get_series_id(kappa=5.0)
    changes = {
        "target": 4, "norm": "l0", "c": 1.0, "image": 1 - settings.image,
        "mask": torch.ones(28, 28, dtype=torch.bool),
    }  # fmt: skip
    for name, value in changes.items():
        assert get_series_id(**{name: value}) != get_series_id()


@pytest.mark.parametrize(("image_name", "file_count"), [("own", 0), ("0", 1)])
def test_only_a_samples_series_is_stored_on_disk(
    settings, tmp_path, monkeypatch, image_name, file_count
):
    monkeypatch.setenv("CW_CACHE", str(tmp_path))
    settings, deadline = replace(settings, image_name=image_name), time.monotonic() + 60
    while not (encoded := series.poll_series(settings, None, "kappa", True)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    entries = json.loads(zlib.decompress(encoded).partition(b"\0")[0])
    assert [entry["option"] for entry in entries] == ["0", "10"]
    assert len(list(tmp_path.iterdir())) == file_count
