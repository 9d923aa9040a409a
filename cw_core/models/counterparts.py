"""Pair a model with its adversarially trained counterpart, and read that one's threat model."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cw_core.engine.problem import NORMS, Norm
from cw_core.models.cards import Card

ROBUST_SUFFIX = "-robust"


class TrainingThreatModel(NamedTuple):
    """The perturbations that a model was trained against: ‖δ‖ ≤ `epsilon` under `norm`."""

    norm: Norm
    epsilon: float


class TrainingPair(NamedTuple):
    """Two models for the same task."""

    standard: Card
    robust: Card  # adversarially trained


def read_training_threat_model(card: Card) -> TrainingThreatModel | None:
    """Return the `norm` (by default L∞) and `epsilon` of the card's `training`, if valid."""
    norm, epsilon = card.training.get("norm", "linf"), card.training.get("epsilon")
    is_valid = norm in NORMS and isinstance(epsilon, int | float) and 0 < epsilon < math.inf
    return TrainingThreatModel(norm, card.training["epsilon"]) if is_valid else None


def is_compatible(card: Card, other_card: Card) -> bool:
    """Return whether both models have the same input size and classes."""
    return (card.input_size, card.classes) == (other_card.input_size, other_card.classes)


def find_robust_counterpart(card: Card, cards: Mapping[str, Card]) -> Card | None:
    """Return the compatible model NAME-robust, where NAME is that of `card` or of its samples.

    An adversarially trained model is its own counterpart.
    """
    if card.name.endswith(ROBUST_SUFFIX):
        return card
    candidates = (cards.get(name + ROBUST_SUFFIX) for name in (card.name, card.samples))
    return next((other for other in candidates if other and is_compatible(other, card)), None)


def find_training_norm(card: Card, cards: Mapping[str, Card]) -> Norm:
    """Return the norm that the robust counterpart of `card` was trained under, by default L∞."""
    robust = find_robust_counterpart(card, cards)
    threat_model = read_training_threat_model(robust) if robust else None
    return threat_model.norm if threat_model else "linf"


def find_training_pair(card: Card, cards: Mapping[str, Card]) -> TrainingPair | None:
    """Return `card` with its robust counterpart or, if it is NAME-robust, with NAME."""
    robust = find_robust_counterpart(card, cards)
    standard = cards.get(card.name.removesuffix(ROBUST_SUFFIX)) if robust is card else card
    if robust and standard and is_compatible(standard, robust):
        return TrainingPair(standard, robust)
    return None
