"""The training hyperparameters of each bundled model."""

from dataclasses import dataclass, replace
from typing import Literal

TEMPERATURES = (1, 2, 5, 10, 20, 50, 100)


@dataclass(frozen=True)
class Recipe:
    """Hyperparameters for AdamW on a one-cycle schedule. Cards store them under these names."""

    data_set: Literal["mnist", "cifar10"]
    epochs: int
    seed: int = 0
    learning_rate: float = 2e-3
    weight_decay: float = 0.05
    batch_size: int = 128
    half: Literal["first", "second"] | None = None  # of the training set; None uses all of it
    mirror: bool = False  # augment with random horizontal flips
    temperature: int | None = None  # distillation T; teacher and student each train for `epochs`
    epsilon: float | None = None  # the radius for adversarial training
    norm: Literal["linf", "l2"] = "linf"  # of `epsilon`
    pgd_step_count: int = 8  # per batch of adversarial training
    initial_weights: str | None = None  # a bundled model to fine-tune; None starts at random


_DISTILLED_MNIST = Recipe("mnist", epochs=5)
_CIFAR10 = Recipe("cifar10", epochs=12, mirror=True)
_MNIST_HALF_B = Recipe("mnist", epochs=8, seed=2, half="second")

RECIPES = {
    "mnist": Recipe("mnist", epochs=10),
    **{
        f"mnist-distilled-{temperature}": replace(_DISTILLED_MNIST, temperature=temperature)
        for temperature in TEMPERATURES
    },
    "mnist-half-a": Recipe("mnist", epochs=8, seed=1, half="first"),
    "mnist-half-b": _MNIST_HALF_B,
    "mnist-half-b-distilled-100": replace(_MNIST_HALF_B, temperature=100),
    "mnist-robust": Recipe("mnist", epochs=6, epsilon=0.3),
    "cifar10": _CIFAR10,
    "cifar10-distilled-100": replace(_CIFAR10, temperature=100),
    # The loss is nearly linear within this radius, so one PGD step is close to the maximum.
    "cifar10-robust": replace(
        _CIFAR10, epochs=2, epsilon=0.5, norm="l2", pgd_step_count=1, initial_weights="cifar10"
    ),
}


def describe_recipe(recipe: Recipe) -> str:
    """Return the one-sentence `description` for the model's card."""
    dataset_name = {"mnist": "MNIST", "cifar10": "CIFAR-10"}[recipe.data_set]
    method = "trained normally"
    if recipe.temperature:
        method = f"defensively distilled at T = {recipe.temperature}"
    if recipe.epsilon:
        norm_name = {"linf": "L∞", "l2": "L2"}[recipe.norm]
        verb = "fine-tuned" if recipe.initial_weights else "trained"
        method = f"{verb} on adversarial examples ({norm_name} up to {recipe.epsilon})"
    subset = f" on the {recipe.half} half of the training set" if recipe.half else ""
    return f"The paper's {dataset_name} network, {method}{subset}."
