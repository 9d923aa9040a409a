"""The Inside the network and Adversarial training pages."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from cw_core import attack, load_model, robustness
from cw_core.models.counterparts import (
    find_robust_counterpart,
    find_training_norm,
    find_training_pair,
    read_training_threat_model,
)
from cw_core.models.registry import find_cards
from pages.shell import accuracy_curves

QUERY = "model=mnist&image=0&target=3"
USER_MODEL_SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(784, 16), nn.Linear(16, 10)

    def forward(self, images):
        return self.head(self.hidden(images.flatten(1)).tanh()).log_softmax(1)
"""


@pytest.fixture
def user_model(tmp_path, monkeypatch):
    """Add a multilayer perceptron with random weights, as the model "perceptron"."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "hidden.weight": (16, 784),
        "hidden.bias": (16,),
        "head.weight": (10, 16),
        "head.bias": (10,),
    }
    weights = {
        name: 0.1 * torch.randn(shape, generator=generator) for name, shape in shapes.items()
    }
    save_file(weights, tmp_path / "perceptron.safetensors")
    (tmp_path / "perceptron_module.py").write_text(USER_MODEL_SOURCE)
    card = {
        "architecture": "perceptron_module.Net",
        "weights": "perceptron.safetensors",
        "input_size": [1, 28, 28],
        "samples": "mnist",
    }
    (tmp_path / "perceptron.json").write_text(json.dumps(card))
    monkeypatch.setenv("CW_MODELS", str(tmp_path))


@torch.no_grad()
def test_chart_and_summary_show_the_attacks_logit_change(open_page, mnist, digits):
    page = open_page("inside_network", QUERY)
    page.assert_renders_without_errors()
    result = attack(mnist, digits[:1], 3)
    expected = float(
        (result.logits - result.original_logits).norm() / result.original_logits.norm()
    )
    assert page.get_curve(1)[-1] == pytest.approx(expected, abs=0.01)
    assert page.parse_number_after("and the logits by") == pytest.approx(100 * expected, abs=1)
    assert page.charts[0]["data"][3]["name"] == "δ against mnist-robust"
    assert len(json.dumps(page.viewers["feature-maps"])) < 1_000_000


def test_layer_and_alpha_are_read_from_the_url(open_page):
    page = open_page("inside_network", f"{QUERY}&layer=1&alpha=0")
    assert "32 channels of 26×26" in page.get_text("note")
    assert page.initial_frames["feature-maps"]["position_label"] == "α = 0.00"
    assert not page.get_curve(1).any()
    page.set_widget("selectbox", "layer", "15")
    assert "10 logits and no spatial map" in page.get_text("note")
    assert "3" in [bar["label"] for bar in page.initial_frames["units"]["bars"][:3]]
    page.update_query_params(layer="99", alpha="nan")
    assert all(f"Ignored {name}=" in page.get_text("error") for name in ("layer", "alpha"))


def test_black_image_has_no_relative_change_at_the_input(open_page, user_model):
    page = open_page("inside_network", "model=perceptron&image=black&target=runner-up")
    assert "δ changes the logits by" in page.get_text()
    assert np.isnan(page.get_curve(1)[0]) and "undefined" in page.get_text("notice")


def test_user_model_has_its_own_layers_and_no_robust_curve(open_page, user_model):
    page = open_page("inside_network", "model=perceptron&image=0&target=runner-up&layer=1")
    assert "16 units and no spatial map" in page.get_text("note")
    assert len(page.charts[0]["data"]) == 3


@pytest.mark.parametrize("page_name", ["inside_network", "adversarial_training"])
def test_attack_with_nothing_to_change_is_reported(open_page, page_name):
    page = open_page(page_name, "model=mnist&image=0&target=7")
    page.assert_renders_without_errors()
    assert page.get_text().count("nothing to change") == 1


def test_training_page_opens_on_the_training_norm(open_page, digits):
    page = open_page("adversarial_training", "model=mnist-robust&image=0&target=3")
    page.assert_renders_without_errors()
    assert not page.get_text("notice") and "up to L∞ = 76.5/255" in page.get_text("note")
    standard, robust = (
        np.abs(page.get_pixels(name, 1) - page.get_pixels(name, 0)).max()
        for name in ("standard", "robust")
    )
    assert page.parse_number_after("a perturbation") == pytest.approx(robust / standard, abs=0.051)

    # The gradient's picture is green where the margin of "3" over "7" rises.
    image = digits[:1].clone().requires_grad_()
    logits = load_model("mnist")(image)[0]
    (gradient,) = torch.autograd.grad(logits[3] - logits[7], image)
    red, green, _ = page.get_pixels("standard", 3)
    assert np.corrcoef((green - red).flatten(), gradient.flatten())[0, 1] > 0.95


def test_another_norm_than_the_training_norm_gets_a_notice(open_page):
    page = open_page("adversarial_training", f"{QUERY}&norm=l2&view=accuracy")
    assert "trained against L∞ attacks, and this is an L2 attack" in page.get_text("notice")


def test_robust_accuracy_is_compared_at_the_training_epsilon(open_page, monkeypatch):
    def run_initial_attacks_only(*arguments, adaptive):
        return robustness(*arguments, adaptive=False)

    monkeypatch.setattr(accuracy_curves, "robustness", run_initial_attacks_only)
    page = open_page("adversarial_training", "model=mnist&view=accuracy&count=50")
    page.click_button("Run the evaluation")
    page.assert_renders_without_errors()
    assert "(0.3)" in page.get_text() and "and 0% for mnist." in page.get_text()
    assert page.parse_number_after("robust accuracy is") > 0


def test_counterparts():
    cards = find_cards()[0]
    for name in ("mnist", "mnist-robust"):
        assert find_training_pair(cards[name], cards) == (cards["mnist"], cards["mnist-robust"])
    assert find_robust_counterpart(cards["mnist-half-a"], cards) == cards["mnist-robust"]
    assert find_training_pair(cards["imagenet-resnet18"], cards) is None
    training = {"norm": "l2", "epsilon": 1}
    own = replace(cards["mnist-robust"], name="mnist-half-a-robust", training=training)
    assert find_training_norm(cards["mnist-half-a"], cards | {own.name: own}) == "l2"


@pytest.mark.parametrize(
    "training", [{}, {"epsilon": None}, {"epsilon": "8/255"}, {"epsilon": 1, "norm": ["l1"]}]
)
def test_invalid_training_metadata_gives_no_threat_model(training):
    assert read_training_threat_model(replace(find_cards()[0]["mnist"], training=training)) is None
