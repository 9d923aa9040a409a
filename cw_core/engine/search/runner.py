"""Running a solver on a task, and verifying its candidates on the caller's model."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core.engine.batches import find_rows, replace_rows, select_rows
from cw_core.engine.device import describe_device
from cw_core.engine.gradients.eot import EOTNetwork
from cw_core.engine.problem import Candidate, quantize_to_8_bit
from cw_core.engine.result import Progress, Result
from cw_core.engine.search.loop import Search
from cw_core.engine.search.quantization import quantize_and_repair
from cw_core.engine.search.trace import TraceRecorder
from cw_core.engine.task import Task, enable_autograd, get_batch_size

type ProgressCallback = Callable[[Progress], object]
MAX_VERIFICATION_RETRIES = 5


class Solver(NamedTuple):
    name: str
    solve: Callable[[Search, Tensor], Candidate]  # its second argument is N×1: a fixed c, or NaN
    typical_steps: int  # for the progress estimate


class _VerifiedImages(NamedTuple):
    image: Tensor
    logits: Tensor  # from the caller's model
    c: Tensor


@enable_autograd()
def run_solver(
    solver: Solver,
    task: Task,
    c: Tensor | None = None,
    on_step: ProgressCallback | None = None,
    start_time: float | None = None,
) -> Result:
    """Solve the images of `task` that are not yet adversarial, in batches.

    Args:
        c: N×1, a fixed c for each image.
        start_time: the `time.perf_counter()` value from which `Result.seconds` is measured.
    """
    start_time = start_time or time.perf_counter()
    network, problem, image_shape = task.network, task.problem, task.network.image_shape
    x, nan = problem.x, torch.full_like(problem.target_margin, math.nan)
    c = nan if c is None else c.to(x)
    verified = _VerifiedImages(x.clone(), _verify_original_images(task), nan.clone())
    empty_traces = TraceRecorder(select_rows(problem, slice(1)), image_shape).build_traces()
    traces = empty_traces * len(x)

    is_unsolved = problem.compute_margin(verified.logits) < problem.success_margin
    unsolved_rows = find_rows(is_unsolved & problem.get_pixel_mask().any(1, keepdim=True))
    batches = unsolved_rows.split(get_batch_size(image_shape)) if len(unsolved_rows) else ()
    retry_count = MAX_VERIFICATION_RETRIES if task.retry_on_rejection else 0
    obstacles = list(task.obstacles)
    for batch_index, rows in enumerate(batches):
        subproblem = select_rows(problem, rows)
        recorder = TraceRecorder(subproblem, image_shape)
        reporter = _Reporter(on_step, task, rows, solver.typical_steps, batch_index, len(batches))
        trace_rows = torch.arange(len(rows), device=x.device)
        search = Search(
            network, subproblem, trace_rows, rows, recorder, reporter, task.seed, obstacles
        )
        solution = _solve_and_verify(solver, search, c[rows], retry_count)
        verified.image[rows], verified.logits[rows], verified.c[rows] = solution
        for row, trace in zip(rows.tolist(), recorder.build_traces(), strict=True):
            traces[row] = trace

    margin = problem.compute_margin(verified.logits)
    success = margin >= problem.success_margin

    def export_column(values: Tensor) -> Tensor:
        return values.flatten().to(task.output_device)

    def export_images(rows: Tensor) -> Tensor:
        return rows.view(-1, *image_shape).to(task.output_device)

    mask = problem.get_pixel_mask().view(-1, *image_shape[1:]).to(task.output_device)
    return Result(
        adversarial=export_images(verified.image),
        success=export_column(success),
        distance=export_column(problem.compute_distance(verified.image).where(success, math.nan)),
        margin=export_column(margin),
        c=export_column(verified.c),
        trace=tuple(traces),
        original=export_images(x),
        original_logits=problem.original_logits.to(task.output_device),
        logits=verified.logits.to(task.output_device),
        targets=export_column(problem.class_index) if problem.is_targeted else None,
        labels=None if problem.is_targeted else export_column(problem.class_index),
        kappa=export_column(task.kappa),
        norm=problem.norm,
        solver=solver.name,
        device=describe_device(network.device),
        seconds=time.perf_counter() - start_time,
        mask=None if problem.mask is None else mask,
        obstacles=tuple(dict.fromkeys(obstacles)),
        classes=task.classes,
    )


def _verify_original_images(task: Task) -> Tensor:
    """Return the logits of x. Where a stochastic model's mean is adversarial, test its samples."""
    network, problem = task.network, task.problem
    logits = problem.original_logits.clone()
    if isinstance(network, EOTNetwork):
        passing = find_rows(problem.compute_margin(logits) >= problem.success_margin)
        for rows in passing.split(get_batch_size(network.image_shape)) if len(passing) else ():
            subproblem = select_rows(problem, rows)
            logits[rows] = network.verify_on_original_model(subproblem, subproblem.x)
    return logits


def _solve_and_verify(
    solver: Solver, search: Search, c: Tensor, retry_count: int
) -> _VerifiedImages:
    """Solve. Where the caller's model rejects a candidate, retry with a larger target margin."""
    network, problem = search.network, search.problem
    best = solver.solve(search, c)
    feasible = problem.project_to_feasible_set(best.image)
    image = quantize_and_repair(network, problem, feasible, best.is_adversarial)
    verified = _VerifiedImages(image, network.verify_on_original_model(problem, image), best.c)
    deficit = problem.success_margin - problem.compute_margin(verified.logits)
    if not retry_count or not len(rows := find_rows(best.is_adversarial & (deficit > 0))):
        return verified
    tolerance = problem.target_margin - problem.success_margin
    retry = search.with_target_margin(problem.target_margin + 2 * deficit + tolerance)
    solution = _solve_and_verify(solver, retry.select_rows(rows), c[rows], retry_count - 1)
    return replace_rows(verified, rows, solution)


def rescale_progress(
    on_step: ProgressCallback | None, start: int, size: int, total: int, index_offset: int
) -> ProgressCallback | None:
    """Wrap `on_step` for a subtask that covers `size` of `total` work units, from `start`.

    `index_offset` is added to the image index of each report.
    """
    if not on_step:
        return None

    def report_progress(progress: Progress) -> None:
        fraction = (start + progress.fraction * size) / total
        on_step(replace(progress, fraction=fraction, index=progress.index + index_offset))

    return report_progress


class _Reporter:
    """Converts the loop's reports on one batch of images into `Progress` for `on_step`."""

    def __init__(
        self,
        on_step: ProgressCallback | None,
        task: Task,
        rows: Tensor,
        typical_steps: int,
        batch_index: int,
        batch_count: int,
    ) -> None:
        self.on_step, self.task, self.rows, self.typical_steps = on_step, task, rows, typical_steps
        self.batch_index, self.batch_count = batch_index, batch_count
        self.best_by_row: dict[int, tuple[float, Tensor | None]] = {}  # distance and image

    def __call__(self, step: int, rows: Tensor, images: Tensor, candidates: Candidate) -> None:
        if not self.on_step:
            return
        row, image, candidate = int(rows[0]), images[0], select_rows(candidates, 0)
        shape, index = self.task.network.image_shape, int(self.rows[row])
        best_distance, best_image = self.best_by_row.get(row, (math.inf, None))
        distance = float(select_rows(self.task.problem, index).compute_distance(candidate.image))
        is_improved = candidate.is_adversarial and distance < best_distance
        if is_improved and torch.equal(candidate.image, quantize_to_8_bit(candidate.image)):
            best_image = candidate.image.view(shape).clone()
            self.best_by_row[row] = distance, best_image
        # The step count is not known in advance, so past the typical one progress is asymptotic.
        ratio = step / self.typical_steps
        batch_fraction = 0.8 * ratio if ratio < 1 else 1 - 0.2 / ratio
        fraction = (self.batch_index + batch_fraction) / self.batch_count
        image, original = (each.view(shape).clone() for each in (image, self.task.problem.x[index]))
        self.on_step(Progress(fraction, step, index, image, original, best_image))
