"""Measure how adversarial examples transfer to another model, against controls of equal L2 norm."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cw_core.engine.problem import QUANTIZATION_STEP, compute_l2_norm, quantize_to_8_bit
from cw_core.engine.result import Result
from cw_core.experiments.probing import predict_logits
from cw_core.models.cards import Card

_BINARY_SEARCH_STEP_COUNT = 20


class TransferResult(NamedTuple):
    """The victim model's predictions for N adversarial examples.

    The three columns are the attack and two controls with the same L2 norm: the perturbation found
    at κ = 0, scaled up, and Gaussian noise.
    """

    is_eligible: Tensor  # N: the attack reached κ, and x itself is not adversarial for the victim
    predicts_target: Tensor  # N×3; all false for an untargeted attack
    changes_prediction: Tensor  # N×3
    l2_norm: Tensor  # N×3
    predictions: Tensor  # N×3
    clean_prediction: Tensor  # N, for x


def list_victim_models(source: Card, cards: Mapping[str, Card]) -> list[str]:
    """Return the other models with the input size and classes of `source`, undistilled first."""
    compatible_cards = [
        card
        for card in cards.values()
        if card.name != source.name
        and (card.input_size, card.classes) == (source.input_size, source.classes)
    ]
    compatible_cards.sort(key=lambda card: (bool(card.teacher), "half" not in card.name))
    return [card.name for card in compatible_cards]


def evaluate_transfer(
    victim: nn.Module, result: Result, zero_kappa_result: Result, labels: Tensor | None = None
) -> TransferResult:
    """Classify the adversarial examples and their controls with `victim`.

    Args:
        victim: the model to transfer to.
        result: an attack on the source model.
        zero_kappa_result: the attack on the same images and the source model at κ = 0.
        labels: N true classes. A change of the victim's prediction to its label does not count.
    """
    x, l2_norm = result.original, compute_l2_norm(result.delta.flatten(1))
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    # The small noise term lets the norm keep growing once every perturbed pixel has saturated.
    direction = zero_kappa_result.delta + 0.02 * QUANTIZATION_STEP * noise
    scaled_control = (
        perturb_to_norm(x, direction, l2_norm) if result.kappa.any() else result.adversarial
    )
    noise_control = perturb_to_norm(x, noise, l2_norm)
    images = torch.stack([result.adversarial, scaled_control, noise_control], 1)

    clean_predictions = predict_logits(victim, x).argmax(1, keepdim=True)
    predictions = predict_logits(victim, images.flatten(0, 1)).argmax(1).view(len(x), -1)
    targets = -1 if result.targets is None else result.targets.cpu()[:, None]
    true_classes = clean_predictions if labels is None else labels[:, None]
    is_x_adversarial = clean_predictions == targets
    if result.targets is None:
        is_x_adversarial = clean_predictions != true_classes
    return TransferResult(
        is_eligible=result.success.cpu() & ~is_x_adversarial[:, 0],
        predicts_target=predictions == targets,
        changes_prediction=(predictions != clean_predictions) & (predictions != true_classes),
        l2_norm=(images - x[:, None]).flatten(2).norm(dim=2).cpu(),
        predictions=predictions,
        clean_prediction=clean_predictions[:, 0],
    )


def perturb_to_norm(x: Tensor, direction: Tensor, l2_norm: Tensor) -> Tensor:
    """Return the first 8-bit images along `direction` whose distance from `x` reaches `l2_norm`.

    Args:
        x: N×C×H×W.
        direction: N×C×H×W, of any magnitude.
        l2_norm: N×1.
    """

    def perturb_images(log_scale: Tensor) -> Tensor:
        return quantize_to_8_bit((x + log_scale.exp().view(-1, 1, 1, 1) * direction).clamp(0, 1))

    low, high = torch.full_like(l2_norm, math.log(1e-5)), torch.full_like(l2_norm, math.log(1e8))
    for _ in range(_BINARY_SEARCH_STEP_COUNT):
        middle = (low + high) / 2
        is_reached = compute_l2_norm((perturb_images(middle) - x).flatten(1)) >= l2_norm
        low, high = torch.where(is_reached, low, middle), torch.where(is_reached, middle, high)
    return perturb_images(high)
