"""The bfloat16 model supplies gradients, and never decides success. These tests force it on."""

import pytest
import torch
from torch import nn

from cw_core import attack, load_model, load_samples
from cw_core.engine.device import has_fast_bfloat16
from cw_core.engine.gradients import diagnostics
from cw_core.engine.task import prepare_task


@pytest.fixture(autouse=True)
def _enable_cpu_bfloat16(monkeypatch):
    monkeypatch.setenv("CW_DEVICE", "cpu")
    monkeypatch.setattr(diagnostics, "has_fast_bfloat16", lambda device: True)


@pytest.fixture(scope="module")
def cifar_images():
    return load_samples("cifar10")[0][:8]


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def has_bfloat16_model(model, images):
    network = prepare_task(model, images).network
    return network.low_precision is not network


@pytest.mark.parametrize("norm", ["l2", "l0", "linf"])
def test_biased_bfloat16_logits_cause_no_false_success(cifar_images, norm):
    model, hook_calls = load_model("cifar10"), []

    def bias_target_logit(_module, _input, logits):
        hook_calls.append(True)
        return logits + 2 * torch.eye(10)[6]

    bfloat16_model = prepare_task(model, cifar_images).network.low_precision.search_model
    bfloat16_model.register_forward_hook(bias_target_logit)
    result = attack(model, cifar_images[:1], 6, norm, steps=50)
    assert hook_calls and result.success.all()
    assert model(result.adversarial).argmax(1).tolist() == [6]
    for l0_round in result.trace[0].rounds:
        assert not l0_round.success or model(l0_round.image[None] / 255).argmax() == 6


@pytest.mark.parametrize(
    "build_layers",
    [
        pytest.param(lambda net: [FunctionLayer(torch.Tensor.float), net], id="casts to float32"),
        pytest.param(lambda net: [net, FunctionLayer(lambda z: z + 1000)], id="loses precision"),
    ],
)
def test_model_that_fails_in_bfloat16_runs_in_float32(
    load_cached_model, cifar_images, build_layers
):
    model = nn.Sequential(*build_layers(load_cached_model("cifar10")))
    assert not has_bfloat16_model(model, cifar_images)
    assert attack(model, cifar_images[:1], 6, steps=30).success.all()


@pytest.mark.skipif(not has_fast_bfloat16(torch.device("cpu")), reason="bfloat16 is emulated")
def test_bfloat16_does_not_increase_distances(cifar_images, monkeypatch):
    model = load_model("cifar10")
    assert has_bfloat16_model(model, cifar_images[:1]) and has_bfloat16_model(model, cifar_images)
    bfloat16_distances = attack(model, cifar_images, 5).distance
    monkeypatch.setattr(diagnostics, "has_fast_bfloat16", lambda device: False)
    ratios = bfloat16_distances / attack(load_model("cifar10"), cifar_images, 5).distance
    assert ratios.median() <= 1.01
    assert ratios.mean() <= 1.02  # an image may converge to another local minimum


@pytest.mark.parametrize("norm", ["l2", "l0", "linf"])
@pytest.mark.slow
def test_mnist_distances_do_not_depend_on_batch_size(mnist, digits, targets, norm):
    batched = attack(mnist, digits[:3], targets[:3], norm).distance
    unbatched = [attack(mnist, digits[[i]], targets[[i]], norm).distance for i in range(3)]
    assert torch.allclose(torch.cat(unbatched), batched, rtol=0.02)
