"""The figures and tables by which `Result` and `Robustness` display themselves."""

import io
import math
from dataclasses import replace

import matplotlib.figure
import numpy as np
import pytest
import torch
from PIL import Image

from cw_core import InputError, attack, defend
from cw_core.baselines import baseline
from cw_core.display import attack_figure, colours
from cw_core.display.figure_files import PRINT_DPI
from cw_core.evaluation.accuracy import create_robustness
from tests.attacks.test_linear_optimum import INITIAL_MARGIN, build_linear_case, compute_optimum
from tests.display.svg import read_svg_texts


@pytest.fixture(scope="module")
def result():
    """FGSM on a linear model, which moves every value by the same known distance."""
    model, x, _ = build_linear_case()
    return baseline("FGSM", model, x)


def create_measurement(eps=None):
    draws = torch.tensor([[0], [0.15], [0.25], [math.inf]])
    return create_robustness(draws, torch.empty(4, 1, 28, 28), [""] * 4, "linf", False, eps=eps)


def test_png_holds_the_exact_pixels_with_no_blur(result, tmp_path):
    result.save_figure(tmp_path / "figure.png")
    pixels = np.asarray(Image.open(tmp_path / "figure.png").convert("RGB"))
    side = round(PRINT_DPI * attack_figure.IMAGE_SIDE)
    top = len(pixels) - round(PRINT_DPI * attack_figure.IMAGE_BOTTOM) - side
    lefts = [round(PRINT_DPI * left) for left in attack_figure.IMAGE_LEFTS]
    x, delta, adversarial = (pixels[top : top + side, left : left + side] for left in lefts)

    def assert_shows(panel, image):
        expected = image.repeat(side // 8, 0).repeat(side // 8, 1)
        assert (panel == expected)[3:-3, 3:-3].all()  # inside the frame

    for panel, image in ((x, result.original), (adversarial, result.adversarial)):
        assert_shows(panel, (255 * image[0].permute(1, 2, 0)).round().numpy())
    is_lighter = result.delta[0].permute(1, 2, 0).numpy() > 0
    assert_shows(delta, np.where(is_lighter, colours.LIGHTER, colours.DARKER))


def test_labels_give_the_predictions_distances_and_scale_as_text(result, tmp_path):
    levels = round(255 * compute_optimum(build_linear_case()[2], "linf", INITIAL_MARGIN))
    result.save_figure(tmp_path / "figure.svg", classes=["$x^$", "<b>&\x00\udce9"])
    assert read_svg_texts(tmp_path / "figure.svg") >= {
        "“$x^$”",
        "“<b>&  ”",
        f"{100 / (1 + math.exp(-INITIAL_MARGIN)):.1f}% confidence",
        f"+{levels}/255",
        f"L∞ = {levels}/255 ({levels / 255:.3g})   ·   L2 = {8 * levels / 255:.3g}   ·   "
        "L0 = 64 pixels",
    }


def test_failure_is_labelled(tmp_path):
    model, x, _ = build_linear_case()
    failure = baseline("FGSM", model, x, targets=1, kappa=1000)
    failure.save_figure(tmp_path / "figure.svg")
    texts = read_svg_texts(tmp_path / "figure.svg")
    assert "Failed attempt x′" in texts and "Adversarial example x′" not in texts
    assert "0 of 1 image" in repr(failure) and "failed" in repr(failure)


def test_file_ignores_and_keeps_the_callers_matplotlib_settings(result, tmp_path):
    result.save_figure(tmp_path / "first.pdf")
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight"}):
        result.save_figure(tmp_path / "second.pdf")
        assert matplotlib.rcParams["text.usetex"]
    assert (tmp_path / "first.pdf").read_bytes() == (tmp_path / "second.pdf").read_bytes()


@pytest.mark.parametrize(
    ("name", "classes", "expected_message"),
    [("f.jpg", None, ".png, .svg or .pdf"), ("a/f.png", None, "exist"), ("f.png", "ab", "2 names")],
)
def test_bad_arguments_write_nothing(result, tmp_path, name, classes, expected_message):
    with pytest.raises(InputError, match=expected_message):
        result.save_figure(tmp_path / name, classes)
    assert not list(tmp_path.iterdir())


def test_large_result_displays_its_first_images_and_says_so(tmp_path):
    model, x, _ = build_linear_case()
    model.class_names = ["dark", "light"]
    batch = baseline("FGSM", defend(model, lambda images: images), x.repeat(100, 1, 1, 1))
    lines = repr(batch).splitlines()
    assert len(lines) == 13 and lines[-1] == "… and 90 more" and "100 of 100 images" in lines[0]
    assert lines[2].split()[:4] == ["0", "dark", "any", "light"]
    assert Image.open(io.BytesIO(batch._repr_png_())).size == (800, 1170)
    assert "0 of 0 images" in repr(batch[:0]) and batch[:0]._repr_png_() is None


def test_loaded_model_names_its_classes(load_cached_model):
    blank_result = attack(load_cached_model("cifar10"), torch.zeros(1, 3, 32, 32), 9, steps=1)
    assert blank_result.classes[9] == "truck"


def test_robustness_shows_the_usual_epsilons_and_a_curve(tmp_path):
    measurement = create_measurement()
    rows = [line.split() for line in repr(measurement).splitlines()[2:]]
    assert [row[-4] for row in rows] == ["75%", "75%", "50%", "25%"]
    measurement.save_figure(tmp_path / "curve.svg", name="$mine")
    assert {"$mine (4 images)", "40/255"} <= read_svg_texts(tmp_path / "curve.svg")
    assert Image.open(io.BytesIO(measurement._repr_png_())).width == 480
    assert "broken on 4" in repr(replace(measurement, broken=torch.ones(4, dtype=torch.bool)))


def test_robustness_at_given_epsilons_shows_only_those_points():
    measurement = create_measurement(eps=(0.2,))
    assert [line.split()[0] for line in repr(measurement).splitlines()[2:]] == ["clean", "51/255"]
    measurement._create_figure_painter("")(figure := matplotlib.figure.Figure())
    (line,) = figure.axes[0].lines
    assert line.get_linestyle() == "None" and line.get_xydata().tolist() == [[0, 75], [0.2, 50]]
