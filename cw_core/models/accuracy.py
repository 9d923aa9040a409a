"""A quick clean-accuracy check, because a wrong mean or std raises no error."""

import math
from dataclasses import dataclass

import torch

from cw_core import size_policy
from cw_core.data.samples import Samples
from cw_core.engine.model.random_state import Classifier, detect_rng_sources
from cw_core.models.cards import Card

MIN_SAMPLE_COUNT = 8  # with fewer samples, only an accuracy of zero is significant


@dataclass(frozen=True)
class CleanAccuracy:
    """A model's accuracy on unperturbed samples."""

    card: Card
    correct_count: int
    sample_count: int
    one_based_correct_count: int = 0  # after subtracting 1 from each label; 0 if a label is 0

    @property
    def has_one_based_labels(self) -> bool:
        """Whether labels that are counted from 1 fit the predictions far better."""
        return self.one_based_correct_count > max(2 * self.correct_count, self.sample_count / 3, 1)

    @property
    def is_suspiciously_low(self) -> bool:
        """Whether it is three standard errors below `card.accuracy` or, with none, under 50%."""
        if self.has_one_based_labels:
            return True
        if self.sample_count < MIN_SAMPLE_COUNT:
            return self.sample_count > 0 and not self.correct_count
        if not (expected := self.card.accuracy):
            return self.correct_count < self.sample_count / 2
        tolerance = 3 * math.sqrt(self.sample_count * expected * (1 - expected)) + 1
        return self.correct_count < self.sample_count * expected - tolerance

    @property
    def summary(self) -> str:
        name, expected = self.card.name, self.card.accuracy
        if not self.sample_count:
            return f"{name} has no labelled samples, so its accuracy is unchecked."
        measurement = (
            f"{name} classifies {self.correct_count} of {self.sample_count} labelled samples "
            f"correctly ({self.correct_count / self.sample_count:.0%})."
        )
        if not self.is_suspiciously_low:
            return measurement
        if self.has_one_based_labels:
            return (
                f"{measurement} The labels seem to be counted from 1, which would make it "
                f"{self.one_based_correct_count} of {self.sample_count}. Classes are counted from "
                "0, so subtract 1 from each label."
            )
        comparison = f"Its card says {expected:.1%}." if expected else "That is below 50%."
        return f"{measurement} {comparison} Check its mean and std, and the order of its classes."


def measure_accuracy(card: Card, model: Classifier, samples: Samples) -> CleanAccuracy:
    """Measure the accuracy of `model`, which returns logits, on the first labelled `samples`."""
    sample_count = size_policy.ACCURACY_SAMPLE_COUNT.select(card.input_size)
    batch = next(samples.iter_labelled_batches(sample_count, sample_count), None)
    if batch is None:
        return CleanAccuracy(card, 0, 0)
    images, labels = batch
    with torch.no_grad():
        logits, _ = detect_rng_sources(lambda: model(images.clone()))  # it seeds a stochastic model
    offsets = labels - logits.argmax(1)
    one_based_count = 0 if (samples.labels == 0).any() else int((offsets == 1).sum())
    return CleanAccuracy(card, int((offsets == 0).sum()), len(labels), one_based_count)
