"""DeepFool (Moosavi-Dezfooli et al., 2016): step to the nearest linearised boundary, and repeat."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core.baselines.losses import OutputKind
from cw_core.engine.network import Network
from cw_core.engine.problem import Candidate, Problem, compute_l2_norm
from cw_core.engine.search.loop import Search, StepCounter

MAX_STEPS = 100
MAX_OTHER_CLASS_COUNT = 9  # only the boundaries of the highest logits are linearised
OVERSHOOT = 0.02


class State(NamedTuple):
    image: Tensor
    delta: Tensor  # the sum of the steps so far, without the overshoot
    has_zero_gradient: Tensor


@dataclass(frozen=True)
class _Step:
    output: OutputKind

    def __call__(
        self, network: Network, problem: Problem, state: State, _: StepCounter
    ) -> tuple[State, Tensor]:
        forward = network.forward(problem, state.image)
        scores = forward.output + problem.target_margin * problem.class_one_hot
        if self.output == "probabilities":
            scores = scores.softmax(1)
        class_count = min(MAX_OTHER_CLASS_COUNT, scores.shape[1] - 1)
        other_classes = (forward.logits + problem.other_class_mask).topk(class_count).indices
        min_distance = torch.full_like(problem.target_margin, math.inf)
        step = torch.zeros_like(problem.x)
        for other_class in other_classes.split(1, dim=1):
            margin = scores.gather(1, other_class) - scores.gather(1, problem.class_index)
            normal = forward.compute_gradient(margin, retain_graph=True)
            normal_norm = compute_l2_norm(normal)
            distance = margin.detach().abs() / normal_norm  # ∞ if the gradient has vanished
            class_step = (distance + 1e-4) * (normal / normal_norm)
            step = torch.where(distance < min_distance, class_step, step)
            min_distance = torch.fmin(min_distance, distance)
        delta = (problem.x + state.delta + step).clamp(0, 1) - problem.x
        image = (problem.x + (1 + OVERSHOOT) * delta).clamp(0, 1)
        return State(image, delta, min_distance.isinf()), forward.logits


def run_deepfool(search: Search, output: OutputKind) -> Candidate:
    """Return each image's first adversarial iterate or, on failure, its best margin."""
    x = search.problem.x
    _, best = search.run_descent(
        _Step(output),
        State(x, torch.zeros_like(x), torch.zeros_like(x[:, :1], dtype=torch.bool)),
        StepCounter.create(MAX_STEPS),
        should_stop=lambda _rows, state, best: best.is_adversarial | state.has_zero_gradient,
        check_interval=1,
    )
    return best
