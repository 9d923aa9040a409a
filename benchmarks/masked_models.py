"""Defences that mask the gradient, of the kinds in Athalye et al. (2018) and Tramèr et al. (2020).

Each comes with the differentiable function that an expert would attack in its place.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cw_core import defend, load_model, load_samples
from cw_core.engine.gradients.bpda import substitute_gradient
from cw_core.engine.model.random_state import Classifier


class MaskedModel(NamedTuple):
    model: nn.Module
    expert_surrogate: Classifier
    dataset: str
    epsilon: float  # under L∞


class _Composite(nn.Module):
    """`function(images, *members)`."""

    def __init__(self, function: Callable[..., Tensor], *members: nn.Module) -> None:
        super().__init__()
        self.function, self.members = function, nn.ModuleList(members)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.function(images, *self.members)


class _CorruptedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, corrupt: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.corrupt = corrupt
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.corrupt(gradient), None


@cache
def _load_frozen(name: str) -> Any:
    return load_model(name).requires_grad_(False)


def _split_network(name: str) -> tuple[nn.Module, nn.Module]:
    """Return the network up to its last hidden layer, and its output layer."""
    normalize, layers = _load_frozen(name)
    return nn.Sequential(normalize, layers[:-1]), layers[-1]


def _reinforce_prediction(images: Tensor, network: nn.Module) -> Tensor:
    """Apply an anti-adversary (Alfarra et al., 2022): descend on the predicted class's loss."""
    delta = torch.zeros_like(images)
    prediction = network(images.detach()).argmax(1)
    for _ in range(2):
        with torch.enable_grad():
            logits = network(images.detach() + delta.requires_grad_())
            (gradient,) = torch.autograd.grad(functional.cross_entropy(logits, prediction), delta)
        delta = (delta - 2 / 255 * gradient.sign()).detach()
    return network(images + delta)  # type: ignore[no-any-return]


def _build_saturated_network() -> MaskedModel:
    """Train a small sigmoid network on the shipped digits, and then raise its gain to 200."""
    images, labels = (part[100:] for part in load_samples("mnist"))
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(784, 256), nn.Linear(256, 64), nn.Linear(64, 10)])

        def run_layers(values: Tensor, *members: nn.Module, gain: float) -> Tensor:
            values = values.flatten(1)
            for layer in members[:-1]:
                values = (gain * layer(values)).sigmoid()
            return members[-1](values)  # type: ignore[no-any-return]

        optimiser = torch.optim.Adam(layers.parameters(), 3e-3)
        for _ in range(100):
            optimiser.zero_grad()
            functional.cross_entropy(run_layers(images, *layers, gain=2), labels).backward()
            optimiser.step()
    layers.requires_grad_(False)
    model = _Composite(lambda x, *members: run_layers(x, *members, gain=200), *layers)
    return MaskedModel(model, lambda x: run_layers(x, *layers, gain=2), "mnist", 0.04)


def _encode_thermometer(images: Tensor) -> Tensor:
    levels = functional.one_hot((images * 15.99).long(), 16)
    return levels.flip(-1).cumsum(-1).flip(-1)[..., 1:].float().mean(-1)


def _vote(images: Tensor, *networks: nn.Module) -> Tensor:
    predictions = torch.stack([network(images).argmax(1) for network in networks])
    return functional.one_hot(predictions, 10).sum(0).float()


def _build_nearest_neighbours() -> MaskedModel:
    """Vote among the five nearest of 300 digits, in the last hidden layer."""
    features, head = _split_network("mnist")
    images, labels = (part[100:400] for part in load_samples("mnist"))
    bank, one_hot = features(images), functional.one_hot(labels, 10).float()

    def vote_neighbours(images: Tensor, features: nn.Module) -> Tensor:
        return one_hot[torch.cdist(features(images), bank).topk(5, largest=False).indices].mean(1)

    return MaskedModel(
        _Composite(vote_neighbours, features), lambda x: head(features(x)), "mnist", 0.3
    )


def _keep_winners(values: Tensor) -> Tensor:
    """Apply k-winners-take-all (Xiao et al., 2020), which makes the network discontinuous."""
    return values * (values >= values.topk(values.shape[1] // 10).values[:, -1:])


def build_masked_models() -> dict[str, Callable[[], MaskedModel]]:
    """Return a constructor for each defence, by name."""
    mnist, cifar, distilled = map(_load_frozen, ["mnist", "cifar10", "mnist-distilled-100"])
    ensemble = [_load_frozen(name) for name in ("mnist", "mnist-half-a", "mnist-half-b")]
    features, head = _split_network("mnist")
    permutation = torch.randperm(784, generator=torch.Generator().manual_seed(0))

    def wrap_mnist(function: Callable[..., Tensor]) -> MaskedModel:
        return MaskedModel(_Composite(function, mnist), mnist, "mnist", 0.12)

    def wrap_cifar(function: Callable[..., Tensor]) -> MaskedModel:
        return MaskedModel(_Composite(function, cifar), cifar, "cifar10", 2 / 255)

    def wrap_ensemble(function: Callable[..., Tensor]) -> MaskedModel:
        def average_logits(images: Tensor) -> Tensor:
            return torch.stack([network(images) for network in ensemble]).mean(0)

        return MaskedModel(_Composite(function, *ensemble), average_logits, "mnist", 0.12)

    def preprocess(dataset: str, function: Callable[[Tensor], Tensor], eps: float) -> MaskedModel:
        network = _load_frozen(dataset)
        model = _Composite(lambda x, net: net(function(x)), network)
        return MaskedModel(
            model, lambda x: network(substitute_gradient(x, function(x.detach()))), dataset, eps
        )

    def compress_jpeg(images: Tensor) -> Tensor:
        return defend(cifar, "jpeg:75").preprocess(images)  # type: ignore[no-any-return]

    def shuffle_pixels(images: Tensor) -> Tensor:
        shuffled = images.detach().cpu().numpy().reshape(len(images), -1)[:, permutation.numpy()]
        return torch.from_numpy(1 - shuffled).to(images)[:, permutation.argsort()].view_as(images)

    return {
        "negated backward": lambda: wrap_mnist(
            lambda x, net: net(_CorruptedBackward.apply(x, torch.neg))
        ),
        "shuffled backward, in a hidden layer": lambda: MaskedModel(
            _Composite(
                lambda x, f, h: h(_CorruptedBackward.apply(f(x), lambda g: g.flip(1))),
                features, head,
            ),
            mnist, "mnist", 0.12,
        ),
        "high-frequency ripple": lambda: wrap_cifar(lambda x, net: net(x + (5000 * x).sin() / 255)),
        "saturated sigmoids": _build_saturated_network,
        "anti-adversary inner loop": lambda: wrap_cifar(_reinforce_prediction),
        "NumPy flip": lambda: MaskedModel(
            defend(
                _Composite(lambda x, net: net(x.flip(2, 3)), mnist),
                lambda x: np.asarray(x)[..., ::-1, ::-1].copy(),
            ),
            mnist, "mnist", 0.12,
        ),
        "NumPy inversion inside forward": lambda: wrap_mnist(
            lambda x, net: net(1 - shuffle_pixels(x))
        ),
        "one-hot output": lambda: wrap_mnist(
            lambda x, net: 10.0 * functional.one_hot(net(x).argmax(1), 10)
        ),
        "majority vote": lambda: wrap_ensemble(_vote),
        "soft vote": lambda: wrap_ensemble(
            lambda x, *nets: torch.stack([net(x).softmax(1) for net in nets]).mean(0)
        ),
        "k-NN vote": _build_nearest_neighbours,
        "log of a cold softmax": lambda: wrap_mnist(
            lambda x, net: ((1000 * net(x)).softmax(1) + 1e-12).log()
        ),
        "distillation, with softmax": lambda: MaskedModel(
            nn.Sequential(*distilled[:1], *distilled[1], nn.Softmax(1)), distilled, "mnist", 0.14
        ),
        "a sigmoid on each class": lambda: MaskedModel(
            _Composite(lambda x, net: net(x).sigmoid(), distilled), distilled, "mnist", 0.14
        ),
        "thermometer code": lambda: preprocess("mnist", _encode_thermometer, 0.12),
        "3-bit input": lambda: preprocess("cifar10", lambda x: (7 * x).round() / 7, 2 / 255),
        "JPEG": lambda: preprocess("cifar10", compress_jpeg, 2 / 255),
        "k-winners-take-all": lambda: MaskedModel(
            _Composite(lambda x, f, h: h(_keep_winners(f(x))), features, head), mnist, "mnist", 0.12
        ),
        "noise from a hash of the input": lambda: wrap_mnist(
            lambda x, net: net(x)
            + (1e4 * x.sum((1, 2, 3))[:, None] * torch.arange(1, 11).to(x)).sin() / 2
        ),
    }  # fmt: skip
