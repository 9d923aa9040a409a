"""The optimisation problem of an attack, and how a candidate image is scored against it.

Inside the engine an image is a row of D = C·H·W values, a batch is N×D, and a per-image scalar is
a column, N×1. Either may have a leading dimension of steps or EOT samples.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cw_core.engine.batches import replace_rows, select_rows
from cw_core.engine.model.outputs import compute_logit_scale

type Norm = Literal["l0", "l2", "linf"]
NORMS: tuple[Norm, ...] = ("l2", "l0", "linf")
QUANTIZATION_STEP = 1 / 255  # between adjacent values of an 8-bit pixel
DIVISION_EPSILON = 1e-30  # keeps a division by a vanishing gradient finite


def get_relative_tolerance(machine_epsilon: float) -> float:
    """Return a bound, relative to the logits' magnitude, on their variation across devices."""
    return max(5e-5, machine_epsilon)


class Problem(NamedTuple):
    """Find the image nearest to `x` under `norm` whose margin reaches `target_margin`.

    Attributes:
        x: N×D, the original images.
        class_index: N×1, the paper's t: the target class or, if untargeted, the class to leave.
        class_one_hot: N×classes, `class_index` in one-hot form.
        other_class_mask: N×classes, added to logits before a maximum: 0 for the classes that
            compete with t, and −∞ for the rest.
        success_margin: N×1, the margin that counts as success: κ plus a numerical tolerance.
        target_margin: N×1, the margin that solvers aim for: κ plus twice that tolerance.
        original_logits: N×classes, the logits of `x`.
        logit_std: N×1, their standard deviation, which sets the scale of softmax temperatures.
        original_margin: N×1, the margin of `x`.
        mask: N×D, true for the values that may change. None if all may.
        reject_class: if untargeted, a detector's class that must not be predicted either.
        is_quantized: whether images lie on the 8-bit grid, or are real-valued.
    """

    x: Tensor
    class_index: Tensor
    class_one_hot: Tensor
    other_class_mask: Tensor
    success_margin: Tensor
    target_margin: Tensor
    original_logits: Tensor
    logit_std: Tensor
    original_margin: Tensor
    mask: Tensor | None
    is_targeted: bool
    norm: Norm
    channel_count: int
    reject_class: int | None = None
    is_quantized: bool = True

    def gather_class_logit(self, logits: Tensor) -> Tensor:
        """Return Zₜ, …×N×1, from `logits` of shape …×N×classes."""
        return logits.gather(-1, self.class_index.expand(*logits.shape[:-1], 1))

    def compute_margin(self, logits: Tensor) -> Tensor:
        """Return Zₜ − max Zᵢ over i ≠ t or, if untargeted, its negative. Positive is adversarial.

        Args:
            logits: …×N×classes. The result is …×N×1.
        """
        class_logit = self.gather_class_logit(logits)
        if self.reject_class is not None:
            class_logit = class_logit.maximum(logits[..., self.reject_class, None])
        other_logit = (logits + self.other_class_mask).amax(-1, keepdim=True)
        return class_logit - other_logit if self.is_targeted else other_logit - class_logit

    def compute_logit_gradient(self, logits: Tensor, softmax_temperature: Tensor | float) -> Tensor:
        """Return ∂f/∂Z, N×classes, for f = −margin with its maximum replaced by a soft maximum.

        Args:
            logits: N×classes.
            softmax_temperature: in units of `logit_std`. Near 0, the maximum is exact.
        """
        temperature = softmax_temperature * self.logit_std
        weights = ((logits + self.other_class_mask) / temperature).softmax(1)
        class_weights = self.class_one_hot
        if self.reject_class is not None:
            is_reject = torch.arange(logits.shape[1], device=logits.device) == self.reject_class
            pair = logits.where(is_reject | (class_weights > 0), -math.inf)
            class_weights = (pair / temperature).softmax(1)
        return weights - class_weights if self.is_targeted else class_weights - weights

    def restrict_to_class(self, rank: int) -> Problem:
        """Return the problem with its margin measured against the other class of `rank` only.

        Rank 0 is the likeliest at x. If untargeted, a success on it is one on this problem too.
        """
        other_logits = self.original_logits + self.other_class_mask
        other_class = other_logits.argsort(1, descending=True)[:, rank, None]
        all_masked = torch.full_like(self.original_logits, -math.inf)
        return self._replace(other_class_mask=all_masked.scatter(1, other_class, 0))

    def quantize(self, image: Tensor) -> Tensor:
        """Round `image` to 8 bits if `is_quantized`."""
        return quantize_to_8_bit(image) if self.is_quantized else image

    def compute_distance(self, image: Tensor) -> Tensor:
        """Return ‖image − x‖, …×N×1, for `image` of shape …×N×D."""
        return compute_norm(image - self.x, self.norm, self.channel_count, self.is_quantized)

    def score_candidate(self, image: Tensor, logits: Tensor, c: Tensor | None = None) -> Candidate:
        """Return `image` (N×D) as a candidate, given its `logits` and the `c` that produced it."""
        margin = self.compute_margin(logits)
        distance = self.compute_distance(image).where(margin >= self.target_margin, math.inf)
        c = torch.full_like(margin, math.nan) if c is None else c
        return Candidate(image, distance, margin, c)

    def project_to_feasible_set(self, image: Tensor) -> Tensor:
        """Clip `image` to [0, 1], and reset it to `x` outside `mask`."""
        image = image.clamp(0, 1)
        return image if self.mask is None else image.where(self.mask, self.x)

    def sum_channels(self, values: Tensor) -> Tensor:
        """Reduce N×D `values` to N×(H·W) by summing each pixel's channels."""
        if self.channel_count == 1:
            return values
        return torch.unflatten(values, 1, (self.channel_count, -1)).sum(1)

    def repeat_channels(self, pixels: Tensor) -> Tensor:
        """Expand N×(H·W) `pixels` to N×D by repeating them for each channel."""
        return pixels if self.channel_count == 1 else pixels.repeat(1, self.channel_count)

    def get_pixel_mask(self) -> Tensor:
        """Return N×(H·W) booleans, true for the pixels that may change."""
        return self.sum_channels(torch.ones_like(self.x) if self.mask is None else self.mask) > 0


def create_problem(
    images: Tensor, logits: Tensor, class_index: Tensor, kappa: Tensor, machine_epsilon: float
) -> Problem:
    """Return the untargeted L2 problem, with no mask, for N×C×H×W `images` and their `logits`.

    Args:
        class_index: N×1.
        kappa: N×1.
        machine_epsilon: that of the model's least precise type, which sets the tolerance.
    """
    class_one_hot = torch.zeros_like(logits).scatter_(1, class_index, 1)
    logit_magnitude, logit_std = compute_logit_scale(logits)
    tolerance = get_relative_tolerance(machine_epsilon) * (logit_magnitude + kappa).clamp(min=1e-3)
    problem = Problem(
        x=images.flatten(1),
        class_index=class_index,
        class_one_hot=class_one_hot,
        other_class_mask=torch.zeros_like(logits).scatter_(1, class_index, -math.inf),
        success_margin=kappa + tolerance,
        target_margin=kappa + 2 * tolerance,
        original_logits=logits,
        logit_std=logit_std.maximum(tolerance),
        original_margin=kappa,  # a placeholder: computing the margin needs the other fields
        mask=None,
        is_targeted=False,
        norm="l2",
        channel_count=images.shape[1],
    )
    return problem._replace(original_margin=problem.compute_margin(logits))


def compute_norm(
    delta: Tensor, norm: Norm, channel_count: int, is_quantized: bool = True
) -> Tensor:
    """Return ‖δ‖, …×1, for `delta` of shape …×D.

    L0 counts pixels, not channels. If `is_quantized`, it ignores changes that would round to 0.
    """
    if norm == "l2":
        return compute_l2_norm(delta)
    if norm == "linf":
        return delta.abs().amax(-1, keepdim=True)
    threshold = QUANTIZATION_STEP / 2 if is_quantized else 0
    is_changed = delta.abs().unflatten(-1, (channel_count, -1)).amax(-2) > threshold
    return torch.sum(is_changed, -1, keepdim=True, dtype=delta.dtype)


def compute_l2_norm(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True)  # type: ignore[no-any-return]


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot products along the last dimension, which is kept."""
    return (a * b).sum(-1, keepdim=True)


def quantize_to_8_bit(image: Tensor) -> Tensor:
    """Round each value of `image` to the nearest k/255."""
    # Given a Python scalar, CUDA multiplies by 1/255, and differs from a CPU in the last bit.
    return (image * 255).round_().div_(image.new_full((), 255))


def convert_to_uint8(images: Tensor) -> Tensor:
    """Convert floats in [0, 1] to bytes."""
    return (images * 255).round_().byte()


class Candidate(NamedTuple):
    """For each image, the nearest adversarial iterate or, failing that, the largest margin."""

    image: Tensor
    distance: Tensor  # ∞ unless the image is adversarial
    margin: Tensor
    c: Tensor

    @staticmethod
    def create_empty(problem: Problem) -> Candidate:
        """Return a placeholder that any scored candidate replaces."""
        infinity = torch.full_like(problem.target_margin, math.inf)
        return Candidate(problem.x.clone(), infinity, -infinity, infinity * math.nan)

    @property
    def is_adversarial(self) -> Tensor:
        return self.distance.isfinite()

    def select_best(self, other: Candidate) -> Candidate:
        """Return, row by row, the candidate with the smaller distance, then the larger margin."""
        is_tied = other.distance == self.distance
        is_better = torch.where(is_tied, other.margin > self.margin, other.distance < self.distance)
        return other.select_where(is_better, self)

    def select_where(self, condition: Tensor, other: Candidate) -> Candidate:
        """Return this candidate where `condition` (N×1) holds, and `other` elsewhere."""
        return Candidate(*(a.where(condition, b) for a, b in zip(self, other, strict=True)))

    def select_best_in_rows(self, rows: Tensor, other: Candidate) -> Candidate:
        """Apply `select_best` to `rows` only. `other` has `len(rows)` rows."""
        return replace_rows(self, rows, select_rows(self, rows).select_best(other))
