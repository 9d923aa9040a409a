"""The one optimisation loop, which every solver runs with its own step function."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.engine.batches import find_rows, map_tensors, replace_rows, select_rows
from cw_core.engine.gradients.eot import EOTNetwork
from cw_core.engine.network import Network
from cw_core.engine.problem import Candidate, Problem
from cw_core.engine.result import Obstacle
from cw_core.engine.search.steps import HasImage, Iterates, Step, run_steps
from cw_core.engine.search.trace import TraceRecorder

# Given the active rows, their state and their best candidates, returns a mask of rows to stop.
type StopCondition[State] = Callable[[Tensor, State, Candidate], Tensor]
# Receives the step count, some rows of the trace, their current images and their best candidates.
type ProgressReporter = Callable[[int, Tensor, Tensor, Candidate], None]


class StepCounter(NamedTuple):
    """The schedule of a step that has no varying hyperparameters."""

    step_number: Tensor  # from 1

    @staticmethod
    def create(step_count: int) -> StepCounter:
        return StepCounter(torch.arange(1, step_count + 1))


@dataclass(frozen=True)
class Search:
    """A solver's context. A solver is a function from a `Search` to a `Candidate`."""

    network: Network
    problem: Problem
    trace_rows: Tensor  # each image's index in `recorder`
    task_rows: Tensor  # and in the task
    recorder: TraceRecorder
    on_progress: ProgressReporter
    seed: int
    obstacles: list[Obstacle]  # a solver appends any that it finds
    step_limit: float = math.inf  # descents stop when `recorder.step_count` reaches it

    @property
    def remaining_steps(self) -> float:
        return self.step_limit - self.recorder.step_count

    def select_rows(self, rows: Tensor) -> Search:
        problem, trace_rows, task_rows = select_rows(
            (self.problem, self.trace_rows, self.task_rows), rows
        )
        return replace(self, problem=problem, trace_rows=trace_rows, task_rows=task_rows)

    def with_network(self, network: Network) -> Search:
        return replace(self, network=network)

    def with_step_limit(self, step_count: float) -> Search:
        """Return a search that stops after `step_count` more steps."""
        return replace(self, step_limit=self.recorder.step_count + step_count)

    def with_target_margin(self, target_margin: Tensor) -> Search:
        return replace(self, problem=self.problem._replace(target_margin=target_margin))

    def create_generator(self, stream_index: int) -> torch.Generator:
        """Return a CPU generator that depends only on `seed` and `stream_index`."""
        return torch.Generator().manual_seed((self.seed * 1_000_003 + stream_index) % 2**63)

    def sample_noise(self, stream_index: int) -> Tensor:
        """Return 1×D Gaussian noise. All rows share it, so that no result depends on its batch."""
        x = self.problem.x
        generator = self.create_generator(stream_index)
        return torch.randn(1, x.shape[1], generator=generator, dtype=x.dtype).to(x.device)

    def get_initial_images(self) -> Tensor:
        """Return x, plus noise where its gradient is zero, as when a blank image fires no ReLU."""
        problem = self.problem
        _, g = self.network.compute_logits_and_gradient(problem, problem.x)
        noisy = problem.project_to_feasible_set(problem.x + 0.05 * self.sample_noise(0))
        return problem.x.where(g.any(1, keepdim=True), noisy)

    def run_descent[State: HasImage, Schedule: tuple[Tensor, ...]](
        self,
        step: Step[State, Schedule],
        state: State,
        schedule: Schedule,
        *,
        is_active: Tensor | None = None,
        should_stop: StopCondition[State] | None = None,
        check_interval: int | None = None,
        low_precision_steps: int = 0,
    ) -> tuple[State, Candidate]:
        """Apply `step` repeatedly. Return the final state and the best iterate of each image.

        Args:
            state: the initial state, with one row per image.
            schedule: a named tuple of hyperparameters, each with one value per step.
            is_active: N×1, the images to optimise. The default is all.
            should_stop: selects images to stop early.
            check_interval: the steps between calls of `should_stop`. The default is one chunk.
            low_precision_steps: this many initial steps may use `network.low_precision`.
        """
        best = Candidate.create_empty(self.problem)
        rows = find_rows(~best.is_adversarial if is_active is None else is_active)
        problem, active_state, active_best = select_rows((self.problem, state, best), rows)
        schedule = map_tensors(lambda column: column.to(problem.x), schedule)
        step_count = int(min(len(schedule[0]), self.remaining_steps))
        chunk_size = size_policy.STEPS_PER_CHUNK.select(self.network.image_shape)
        chunk_size, steps_since_check = min(chunk_size, check_interval or chunk_size), 0
        for start in range(0, step_count, chunk_size):
            if not len(rows):
                break
            is_low_precision = start + chunk_size <= low_precision_steps
            network = self.network.low_precision if is_low_precision else self.network
            chunk = select_rows(schedule, slice(start, min(start + chunk_size, step_count)))
            previous = active_state
            active_state, iterates = network.call_function(
                run_steps, step, problem, previous, chunk
            )
            if network.is_exact:
                is_adversarial = iterates.margin >= problem.target_margin
                active_best = active_best.select_best(iterates.select_best(is_adversarial))
            else:
                active_best = self._confirm_iterates(problem, iterates, active_best)
                active_state = _discard_unconfirmed_distance(active_state, previous, active_best)
            self.recorder.add_iterates(self.trace_rows[rows], iterates, problem.norm)
            self.report_progress(rows, active_state.image, active_best)
            steps_since_check += len(iterates.image)
            if should_stop and steps_since_check >= (check_interval or 0):
                steps_since_check = 0
                if (is_stopped := should_stop(rows, active_state, active_best)).any():
                    state, best = replace_rows((state, best), rows, (active_state, active_best))
                    rows, problem, active_state, active_best = select_rows(
                        (rows, problem, active_state, active_best), find_rows(~is_stopped)
                    )
        return replace_rows((state, best), rows, (active_state, active_best))

    def _confirm_iterates(self, problem: Problem, iterates: Iterates, best: Candidate) -> Candidate:
        """Test an inexact network's successes on the exact one, nearest first, until one holds."""
        none_eligible = torch.zeros_like(iterates.margin, dtype=torch.bool)
        best = best.select_best(iterates.select_best(none_eligible))
        is_untested = iterates.margin >= problem.target_margin
        for _ in range(2 if isinstance(self.network, EOTNetwork) else len(is_untested)):
            claim = iterates.select_best(is_untested & (iterates.distance < best.distance))
            if not len(rows := find_rows(claim.is_adversarial)):
                break
            subproblem, image, c = select_rows((problem, claim.image, claim.c), rows)
            logits = self.network.compute_confirmation_logits(subproblem, image)
            best = best.select_best_in_rows(rows, subproblem.score_candidate(image, logits, c))
            is_untested &= (iterates.distance != claim.distance) | (iterates.margin != claim.margin)
        return best

    def record_round(
        self,
        is_recorded: Tensor,
        allowed: Tensor,
        score: Tensor,
        candidate: Candidate,
        swapping: bool = False,
    ) -> None:
        """Add a `Round` of an L0 attack to the traces.

        Args:
            is_recorded: N×1, the images to which the round applies.
            allowed: N×(H·W), the pixels that could change.
            score: N×(H·W), each pixel's |g·δ|.
        """
        fields = self.trace_rows, allowed, score, candidate.image, candidate.is_adversarial
        if self.recorder.problem.norm == "l0" and len(rows := find_rows(is_recorded)):
            self.recorder.add_round(*select_rows(fields, rows), swapping)

    def report_progress(self, rows: Tensor, images: Tensor, best: Candidate) -> None:
        """Report the `images` and `best` of `rows`. The caller's callback may raise to cancel."""
        self.on_progress(self.recorder.step_count, self.trace_rows[rows], images, best)


def _discard_unconfirmed_distance(state: Any, previous: Any, confirmed: Candidate) -> Any:
    """Reset `state.best_distance`, if the solver tracks it, to the best confirmed distance."""
    if not hasattr(state, "best_distance"):
        return state
    return state._replace(best_distance=previous.best_distance.minimum(confirmed.distance))
