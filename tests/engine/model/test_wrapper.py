"""The attack accepts a model however it is implemented, and leaves its state unchanged."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cw_core import InputError, attack, defend, robustness
from cw_core.baselines import baseline
from tests.engine.conftest import (
    WrappedModel,
    add_postprocessing,
    add_preprocessing,
    predict_classes,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
TARGETS, STEP_COUNT = [3, 8], 40


@pytest.fixture(scope="module")
def reference_result(mnist, digits):
    return attack(mnist, digits[:2], TARGETS, steps=STEP_COUNT)


def compute_features_and_logits(model, images):
    normalise, layers = model.network
    features = layers[:-1](normalise(images))
    return features, layers[-1](features)


def copy_in_inference_mode(network):
    with torch.inference_mode():
        return copy.deepcopy(network)


EQUIVALENT_MODELS = {
    "compiled": lambda net: torch.compile(net),
    "created in inference mode": copy_in_inference_mode,
    "not copyable": lambda net: WrappedModel(
        net, lambda model, x: model.network(x), lock=threading.Lock()
    ),
    "batch size 1 only": lambda net: add_preprocessing(net, lambda x: x.view(1, 1, 28, 28)),
    "modifies its input": lambda net: add_preprocessing(net, lambda x: x.mul_(2) / 2),
    "no_grad": lambda net: WrappedModel(net, torch.no_grad()(lambda model, x: model.network(x))),
    "reentrant checkpointing": lambda net: WrappedModel(
        net, lambda model, x: checkpoint(model.network, x, use_reentrant=True)
    ),
    "probabilities": lambda net: add_postprocessing(net, lambda z: z.softmax(1)),
    "squeezed output": lambda net: add_postprocessing(net, torch.squeeze),
    "batch size 2 or more": lambda net: add_postprocessing(net, lambda z: z.squeeze().flatten(1)),
    "1×1 feature maps": lambda net: add_postprocessing(net, lambda z: z[..., None, None]),
    "logits, probabilities": lambda net: add_postprocessing(net, lambda z: (z, z.softmax(1))),
    "loss, classes, logits": lambda net: add_postprocessing(
        net, lambda z: (z.mean(), z.argmax(1), z)
    ),
    "features, logits": lambda net: WrappedModel(net, compute_features_and_logits),
    "logits, features": lambda net: WrappedModel(
        net, lambda model, x: compute_features_and_logits(model, x)[::-1]
    ),
    "dict": lambda net: add_postprocessing(
        net, lambda z: {"probabilities": z.softmax(1), "logits": z}
    ),
    ".logits": lambda net: add_postprocessing(net, lambda z: SimpleNamespace(logits=z)),
}


@pytest.mark.parametrize("variant", EQUIVALENT_MODELS)
def test_equivalent_models_give_the_same_result(mnist, digits, reference_result, variant):
    result = attack(EQUIVALENT_MODELS[variant](mnist), digits[:2], TARGETS, steps=STEP_COUNT)
    assert predict_classes(mnist, result.adversarial) == TARGETS and result
    assert torch.allclose(result.distance, reference_result.distance, rtol=0.05)
    assert torch.equal(result.original, digits[:2])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_single_logit_is_a_binary_classifier(mnist, digits, shape):
    model = add_postprocessing(mnist, lambda z: (z[:, 7] - z[:, 2]).reshape(shape))
    result = attack(model, digits[:2], steps=STEP_COUNT)  # the labels are 7 and 2
    assert result and model(result.adversarial).flatten().sign().tolist() == [-1, 1]


def test_single_sigmoid_is_a_binary_classifier(mnist, digits):
    model = add_postprocessing(mnist, lambda z: ((z[:, 7] - z[:, 2]) / 4).sigmoid())
    result = attack(model, digits[:2], steps=80)
    assert result and (model(result.adversarial) > 0.5).tolist() == [False, True]


@pytest.mark.parametrize("fill_value", [-1e4, -1e9, -torch.inf])
def test_masked_classes_do_not_affect_the_result(mnist, digits, fill_value):
    masked_classes = torch.tensor([3, 5, 6, 8, 9])
    model = add_postprocessing(mnist, lambda z: z.index_fill(1, masked_classes, fill_value))
    expected = attack(add_postprocessing(mnist, lambda z: z[:, [0, 1, 2, 4, 7]]), digits[:2])
    assert attack(model, digits[:2]).distance == pytest.approx(expected.distance, rel=0.01)


def test_stateful_model_is_left_unchanged(mnist, digits):
    def forward(model, images):
        model.call_count, model.last_input = model.call_count + 1, images
        model.norm.running_var.add_(1e-9)
        model.norm.num_batches_tracked = model.norm.num_batches_tracked + 1
        return model.norm(model.network(images))

    model = WrappedModel(mnist, forward, call_count=0, norm=nn.BatchNorm1d(10)).train()
    model.norm.running_var.fill_(1e-3)
    expected = copy.deepcopy(model.state_dict())
    assert attack(model, digits[:2], TARGETS, steps=STEP_COUNT)
    assert model.call_count == 0 and not hasattr(model, "last_input") and model.norm.training
    assert all(torch.equal(expected[name], value) for name, value in model.state_dict().items())


def create_blending_function():
    history = [0.0]

    def blend_with_previous_input(images):
        previous, history[0] = history[0], float(images.detach().mean())
        return images + previous

    return blend_with_previous_input


def test_history_in_an_attribute_affects_neither_the_result_nor_the_model(mnist, digits):
    def forward(model, images):
        model.history.append(images)
        return model.network(images) + (len(model.history) - 1) * torch.eye(10).to(images)[3]

    model = WrappedModel(mnist, forward, history=[])
    result = attack(model, digits[:2], TARGETS, steps=STEP_COUNT)
    assert model.history == [] and predict_classes(mnist, result.adversarial) == TARGETS


def test_model_that_adapts_its_weights_is_rejected_and_restored(mnist, digits):
    @torch.enable_grad()
    def forward(model, images):
        logits = model.network(images)
        logits.softmax(1).square().sum().backward()
        torch.optim.SGD(model.parameters(), 1e3).step()
        return logits.detach()

    model = WrappedModel(mnist, forward)
    with pytest.raises(InputError, match="updates its parameter"):
        attack(model, digits[8:9])
    pairs = zip(model.network.parameters(), mnist.parameters(), strict=True)
    assert all(torch.equal(actual, expected) and actual.grad is None for actual, expected in pairs)


def test_batch_norm_defence_runs_in_evaluation_mode(mnist, digits):
    layer = nn.BatchNorm2d(1)
    layer.running_var.fill_(0.8)
    model = defend(mnist, layer)
    result = attack(model, digits[:2], TARGETS, steps=STEP_COUNT)
    assert layer.training and predict_classes(model.eval(), result.adversarial) == TARGETS


@pytest.mark.slow
def test_default_dtype_does_not_matter(mnist, digits):
    norms = ("l2", "l0", "linf")
    expected = [attack(mnist, digits[:1], 3, norm).distance.item() for norm in norms]
    torch.set_default_dtype(torch.float64)
    try:
        actual = [attack(mnist, digits[:1].double(), 3, norm).distance.item() for norm in norms]
        assert attack(mnist, digits[:1], 3, c=3, steps=60)
        model = defend(nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), "bits:6")
        images = torch.rand(1, 1, 4, 4)
        assert robustness(model, images, model(images).argmax(1), "l2").distance.isfinite()
        model, images = nn.Sequential(nn.Flatten(), nn.Linear(1200, 3)), torch.rand(1, 3, 20, 20)
        assert attack(model, images, norm="l0", steps=100) and baseline("FGS", model, images)
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual == pytest.approx(expected, rel=0.15)


UNSUPPORTED_MODELS = {  # by the expected error message
    "other images in its batch": lambda net: nn.Sequential(
        nn.BatchNorm2d(1, track_running_stats=False), net
    ),
    "depend on earlier calls.*Reset": lambda net: add_preprocessing(
        net, create_blending_function()
    ),
    r"ambiguous.*\[INDEX\]": lambda net: add_postprocessing(net, lambda z: (z.roll(1, 1), z)),
    "ambiguous": lambda net: add_postprocessing(net, lambda z: (z[:, :2] / 2, z)),
    "Remove its argmax": lambda net: add_postprocessing(net, lambda z: z.argmax(1)),
    'ambiguous.*"logits"': lambda net: add_postprocessing(net, lambda z: (z, z[:, :4])),
    "N×classes": lambda net: add_postprocessing(net, lambda z: z.view(-1, 2, 5)),
    "not finite": lambda net: add_postprocessing(net, lambda z: z / 0),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("message", UNSUPPORTED_MODELS)
def test_unsupported_model_is_rejected_with_a_remedy(mnist, digits, message):
    with pytest.raises(InputError, match=message):
        attack(UNSUPPORTED_MODELS[message](mnist), digits[:2])
