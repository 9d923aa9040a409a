"""FGSM (Goodfellow et al., 2015) and iterative FGSM, or BIM (Kurakin et al., 2016).

The paper calls them FGS and IGS. Both move every value along −sign(∇ loss). Here each searches for
the smallest ε that succeeds. A level is one quantisation step, 1/255.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.baselines.bisection import bisect_epsilon
from cw_core.baselines.losses import OutputKind, compute_loss_gradient
from cw_core.engine.batches import find_rows, select_rows
from cw_core.engine.device import lock_device
from cw_core.engine.network import Network
from cw_core.engine.problem import QUANTIZATION_STEP, Candidate, Problem, quantize_to_8_bit
from cw_core.engine.search.loop import Search, StepCounter

STEPS_PER_LEVEL, EXTRA_STEPS = 2, 20  # enough for iterative FGSM to travel ε twice


def run_fgsm(search: Search, output: OutputKind) -> Candidate:
    """Compute one gradient, then try every ε in order, since success is not monotonic in ε."""
    network, problem = search.network, search.problem
    with lock_device(network.device):
        forward = network.forward(problem, problem.x)
        direction = -compute_loss_gradient(problem, forward, output).sign()
    best = problem.score_candidate(problem.x, forward.logits)
    batch_size = size_policy.FGSM_EPSILON_BATCH_SIZE.select(network.image_shape)
    for levels in torch.arange(1, 256).to(problem.x).split(batch_size):
        rows = find_rows(~best.is_adversarial & direction.any(1, keepdim=True))
        if not len(rows):
            break
        active_problem = select_rows(problem, rows)
        delta = QUANTIZATION_STEP * levels.view(-1, 1, 1) * direction[rows]  # levels×rows×D
        images = quantize_to_8_bit((active_problem.x + delta).clamp(0, 1))
        logits = network.compute_logits(images).unflatten(0, (len(levels), -1))
        for level_images, level_logits in zip(images, logits, strict=True):
            candidate = active_problem.score_candidate(level_images, level_logits)
            best = best.select_best_in_rows(rows, candidate)
        search.report_progress(rows, images[-1], select_rows(best, rows))
    return best


class State(NamedTuple):
    image: Tensor
    tau: Tensor  # ε, under the name that the trace records
    remaining_steps: Tensor  # 0 once the gradient has vanished


@dataclass(frozen=True)
class _Step:
    output: OutputKind

    def __call__(
        self, network: Network, problem: Problem, state: State, _: StepCounter
    ) -> tuple[State, Tensor]:
        forward = network.forward(problem, state.image)
        direction = -compute_loss_gradient(problem, forward, self.output).sign()
        delta = state.image + QUANTIZATION_STEP * direction - problem.x
        delta = delta.clamp(-state.tau, state.tau)
        remaining_steps = (state.remaining_steps - 1) * direction.any(1, keepdim=True)
        image = quantize_to_8_bit((problem.x + delta).clamp(0, 1))
        return State(image, state.tau, remaining_steps), forward.logits


def run_iterative_fgsm(search: Search, output: OutputKind) -> Candidate:
    """Take steps of one level from x, clipped to ε, and bisect on ε."""
    problem = search.problem
    counter = StepCounter.create(255 * STEPS_PER_LEVEL + EXTRA_STEPS)

    def attack_at_epsilon(levels: Tensor, is_active: Tensor) -> Candidate:
        state = State(problem.x, levels * QUANTIZATION_STEP, levels * STEPS_PER_LEVEL + EXTRA_STEPS)
        return search.run_descent(
            _Step(output), state, counter, is_active=is_active, should_stop=_should_stop
        )[1]

    return bisect_epsilon(problem, attack_at_epsilon)


def _should_stop(_rows: Tensor, state: State, best: Candidate) -> Tensor:
    return best.is_adversarial | (state.remaining_steps <= 0)
