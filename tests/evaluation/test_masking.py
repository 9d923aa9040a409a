"""Behind gradient masking, an attack gets through or the evaluation says that it did not."""

import pytest
import torch
from torch import nn

from benchmarks.masked_models import build_masked_models
from benchmarks.masking import run_adaptive_attack
from cw_core import attack, load_model, load_samples, robustness
from cw_core.engine.gradients import factory
from tests.engine.conftest import predict_classes

CONSTRUCTORS = build_masked_models()


def load_case(name, image_count):
    case = CONSTRUCTORS[name]()
    return case, *(part[:image_count] for part in load_samples(case.dataset))


@pytest.mark.parametrize(
    "name",
    [
        "negated backward",
        "shuffled backward, in a hidden layer",
        "NumPy flip",
        "NumPy inversion inside forward",
        "one-hot output",
        "log of a cold softmax",
        "thermometer code",
    ],
)
def test_attack_comes_as_near_as_on_the_undefended_network(mnist, name):
    case, images, labels = load_case(name, 1)
    result, expected = (attack(model, images, steps=100) for model in (case.model, mnist))
    assert predict_classes(case.model, result.adversarial) != labels.tolist()
    assert result.distance <= 1.1 * expected.distance
    assert "surrogate" in [obstacle.kind for obstacle in result.obstacles]


@pytest.mark.slow
@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_accuracy_is_no_higher_than_under_an_experts_attack(name):
    case, images, labels = load_case(name, 1)
    result = robustness(case.model, images, labels)
    assert result.accuracy(case.epsilon) <= run_adaptive_attack(case, images, labels)
    assert bool(result.broken.any()) == (name == "k-NN vote")  # which has no gradient at all
    with torch.no_grad():
        assert (case.model(result.adversarial).argmax(1) != labels).all()


class _NegatedBackward(torch.autograd.Function):
    forward = staticmethod(lambda _context, values: values.clone())
    backward = staticmethod(lambda _context, gradient: -gradient)


def test_wrong_gradient_with_no_surrogate_is_reported(monkeypatch):
    monkeypatch.setattr(factory, "find_surrogates", lambda *_: [])
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 5))
    model[1].weight.data = torch.randn(5, 64, generator=generator)
    model.register_forward_pre_hook(lambda _module, inputs: _NegatedBackward.apply(*inputs))
    images = torch.rand(3, 1, 8, 8, generator=generator)
    result = robustness(model, images, model(images).argmax(1))
    assert result.broken.all() and result.accuracy(1e-6) == 0 and result.accuracy(0) == 1
    assert "3 failed the gradient check" in str(result.obstacles[-1])


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2", "l0"])
@pytest.mark.parametrize("name", ["mnist-distilled-100", "mnist-robust", "cifar10"])
def test_sound_network_is_not_flagged(name, norm):
    images, labels = (part[:1] for part in load_samples(name))
    result = robustness(load_model(name), images, labels, norm)
    assert not result.broken.any() and not result.obstacles
