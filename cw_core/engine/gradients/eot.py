"""Expectation over transformation (EOT) for stochastic models (Athalye et al., 2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.engine.model.random_state import Classifier, SeededSampler
from cw_core.engine.network import Network
from cw_core.engine.problem import Problem

MIN_SUCCESS_RATE = 0.9  # the fraction of fresh samples on which a success must be adversarial
MARGIN_STD_FACTOR = 2.0  # the search keeps the mean margin this many standard deviations above κ


class SampleCounts(NamedTuple):
    """The number of forward passes for each purpose."""

    gradient: int
    confirmation: int
    verification: int


def get_sample_counts(image_shape: Sequence[int]) -> SampleCounts:
    return SampleCounts(
        size_policy.EOT_GRADIENT_SAMPLE_COUNT.select(image_shape),
        size_policy.EOT_CONFIRMATION_SAMPLE_COUNT.select(image_shape),
        size_policy.EOT_VERIFICATION_SAMPLE_COUNT.select(image_shape),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class EOTNetwork(Network):
    """A stochastic model, whose logits and gradient are averaged over samples."""

    sampler: SeededSampler
    sample_counts: SampleCounts
    margin_std_factor: float = MARGIN_STD_FACTOR
    has_fixed_samples: bool = False

    def __call__(self, problem: Problem, images: Tensor) -> Tensor:
        """Return the mean logits, each shifted against the attack by its margin's deviation."""
        sampler = self.sampler.with_seed(0) if self.has_fixed_samples else self.sampler
        samples = sampler.sample_logits(
            partial(self._run_search_model, problem),
            images.view(-1, *self.image_shape),
            self.sample_counts.gradient,
        )
        if len(samples) == 1:
            return samples[0]
        margin_std = (samples - problem.gather_class_logit(samples)).detach().std(0)
        sign = 1 if problem.is_targeted else -1
        return samples.mean(0) + sign * self.margin_std_factor * margin_std

    def with_fixed_samples(self) -> Network:
        return replace(self, has_fixed_samples=True, margin_std_factor=0)

    def _run_inference(self, classifier: Classifier, images: Tensor) -> Tensor:
        """Return the mean logits over a fixed set of samples."""
        sample_count = 4 * get_sample_counts(self.image_shape).gradient
        sampler = self.sampler.with_seed(0)
        return self.sample_logits(classifier, images, sample_count, sampler).mean(0)

    def compute_confirmation_logits(self, problem: Problem, images: Tensor) -> Tensor:
        sample_count = self.sample_counts.confirmation
        samples = self.sample_logits(self.search_model, images, sample_count, self.sampler)
        success_rate = float(torch.special.ndtr(torch.tensor(self.margin_std_factor)))
        return select_quantile_logits(samples, problem.compute_margin(samples), success_rate)

    def verify_on_original_model(self, problem: Problem, images: Tensor) -> Tensor:
        """Require two standard errors above `MIN_SUCCESS_RATE`, so that new samples agree."""
        sample_count = self.sample_counts.verification
        standard_error = math.sqrt(MIN_SUCCESS_RATE * (1 - MIN_SUCCESS_RATE) / sample_count)
        success_rate = MIN_SUCCESS_RATE + 2 * standard_error
        samples = self.sample_logits(self.original_model, images, sample_count, self.sampler)
        return select_quantile_logits(samples, problem.compute_margin(samples), success_rate)

    def sample_logits(
        self, classifier: Classifier, images: Tensor, sample_count: int, sampler: SeededSampler
    ) -> Tensor:
        """Return `sample_count`×N×classes logits for N×D `images`, without a gradient."""
        sample = partial(sampler.sample_logits, classifier, sample_count=sample_count)
        return super()._run_inference(sample, images)


def select_quantile_logits(
    sample_logits: Tensor, sample_margins: Tensor, success_rate: float
) -> Tensor:
    """Return each image's logits at the (1 − `success_rate`) quantile of its margin.

    Args:
        sample_logits: S×N×classes, from S forward passes.
        sample_margins: S×N×1.
        success_rate: the fraction of passes whose margin is at least the returned one's.
    """
    rank = math.ceil(success_rate * len(sample_logits)) - 1
    sample_index = sample_margins.argsort(0, descending=True)[rank]
    return sample_logits.take_along_dim(sample_index[None], 0)[0]
