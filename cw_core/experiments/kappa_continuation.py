"""L2 previews for every value of κ from one descent, whose target margin keeps rising.

Large images gain nothing from batching, and a separate preview for each value would take ten
times as many steps. This descent is the fast solver's with almost no decay of δ, so its distances
differ from those of a full attack, as any preview's do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cw_core.attacks.fast import l2
from cw_core.engine.problem import Candidate
from cw_core.engine.result import Result
from cw_core.engine.search.loop import Search
from cw_core.engine.search.runner import Solver, run_solver
from cw_core.engine.task import Task, prepare_task

DELTA_DECAY = 0.01  # any more loses the margin faster than a step regains it
SOFTMAX_TEMPERATURE = 0.3  # at a large κ, many classes are close to the runner-up
GRADIENT_EMA_WEIGHT = 0.5
LOOKAHEAD = 3  # a step aims this many increments of κ further, and more after each miss
MAX_MARGIN_GAIN = (
    3.0  # per step, in standard deviations of the logits: a longer one wastes distance
)
MAX_STEPS_PER_VALUE = 20


def iter_kappa_continuation(
    model: nn.Module, image: Tensor, kappa_values: Sequence[float], **settings: Any
) -> Iterator[Result]:
    """Yield a successful result for each of the leading `kappa_values` that the descent reaches.

    Args:
        model: the model to attack.
        image: 1×C×H×W.
        kappa_values: two or more, ascending and evenly spaced.
        settings: `targets`, `labels` and `mask`, as for `attack`.
    """
    task = prepare_task(model, image, **settings)
    descent = _Descent(task, kappa_values[1] - kappa_values[0])
    solver, result = Solver("fast", descent.reach_target_margin, MAX_STEPS_PER_VALUE), None
    for kappa in kappa_values:
        problem = task.problem._replace(
            success_margin=task.problem.success_margin + kappa,
            target_margin=task.problem.target_margin + kappa,
        )
        if result is None or float(result.margin) < float(problem.success_margin):
            result = run_solver(solver, task._replace(problem=problem))
        if not result.success:
            return
        trace = replace(result.trace[0], steps=descent.step_count)
        yield replace(result, kappa=torch.full_like(result.kappa, kappa), trace=(trace,))


class _Descent:
    """The state of the descent, which persists between calls of the solver."""

    def __init__(self, task: Task, kappa_increment: float) -> None:
        self.state, self.step_count = l2.create_state(task.problem, task.problem.x), 0
        self.margin, self.kappa_increment = task.problem.original_margin, kappa_increment

    def reach_target_margin(self, search: Search, _c: Tensor) -> Candidate:
        """Return the first further iterate with the search's target margin, or else the last."""
        problem = search.problem
        for miss_count in range(MAX_STEPS_PER_VALUE):
            lookahead = (LOOKAHEAD + miss_count) * self.kappa_increment
            reachable_margin = self.margin + MAX_MARGIN_GAIN * problem.logit_std
            step_margin = (problem.target_margin + lookahead).minimum(reachable_margin)
            schedule = l2.Schedule(
                delta_decay=torch.tensor([DELTA_DECAY]),
                softmax_temperature=torch.tensor([SOFTMAX_TEMPERATURE]),
                overshoot=torch.zeros(1),
                gradient_ema_weight=torch.tensor([GRADIENT_EMA_WEIGHT if self.step_count else 1.0]),
            )
            step_search = search.with_target_margin(step_margin)
            self.state, iterate = step_search.run_descent(l2.take_step, self.state, schedule)
            self.margin, self.step_count = iterate.margin, self.step_count + 1
            if self.margin >= problem.target_margin:
                break
        return iterate
