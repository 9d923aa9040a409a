"""Recording each image's trace in bounded memory."""

import torch
from torch import Tensor

from cw_core.engine.batches import find_rows, select_rows
from cw_core.engine.problem import Norm, Problem, convert_to_uint8
from cw_core.engine.result import Round, Trace
from cw_core.engine.search.steps import Iterates

MAX_TRACE_BYTES = 4 * 2**20  # per image
MAX_FRAME_COUNT, MAX_ROUND_COUNT = 100, 256


class TraceRecorder:
    """Keeps every `stride`-th iterate of each image. When full, it doubles the stride."""

    def __init__(self, problem: Problem, image_shape: tuple[int, ...]) -> None:
        x = problem.x
        image_count, value_count = x.shape
        self.problem, self.image_shape = problem, image_shape
        self.capacity = max(8, min(MAX_FRAME_COUNT, MAX_TRACE_BYTES // value_count)) // 2 * 2
        self.max_round_count = max(16, min(MAX_ROUND_COUNT, MAX_TRACE_BYTES // value_count))
        # Discarded iterates are written to a spare slot, which avoids synchronising with a GPU.
        self.images = x.new_empty((image_count, self.capacity + 1, value_count), dtype=torch.uint8)
        self.scalars = x.new_empty((image_count, self.capacity + 1, 4))
        self.image_step_counts = x.new_zeros(image_count, dtype=torch.long)
        self.stride = torch.ones_like(self.image_step_counts)
        self.rounds: list[list[Round]] = [[] for _ in range(image_count)]
        self.c_trials = x.new_empty((image_count, 0, 2))
        self.step_count = 0  # of the loop, whichever images were active

    def add_iterates(self, rows: Tensor, iterates: Iterates, norm: Norm) -> None:
        """Record the `iterates` of `rows`, whose distances are under `norm`."""
        count = len(iterates.image)
        step = self.image_step_counts[rows] + torch.arange(count, device=rows.device)[:, None]
        self.image_step_counts[rows] += count
        self.step_count += count
        if self.step_count > self.capacity:
            self._subsample_full_rows()
        if norm != self.problem.norm:  # a restart may initialise under another norm
            distance = select_rows(self.problem, rows).compute_distance(iterates.image)
            iterates = iterates._replace(distance=distance)
        stride = self.stride[rows]
        slot = torch.where(step % stride == 0, step // stride, self.capacity)
        self.images[rows, slot] = convert_to_uint8(iterates.image)
        self.scalars[rows, slot] = torch.cat(iterates[1:], 2)

    def _subsample_full_rows(self) -> None:
        while len(rows := find_rows(self.image_step_counts > self.capacity * self.stride)):
            for buffer in (self.images, self.scalars):
                buffer[rows, : self.capacity // 2] = buffer[rows, : self.capacity : 2]
            self.stride[rows] *= 2

    def add_c_trial(self, rows: Tensor, c: Tensor, distance: Tensor) -> None:
        """Record one step of the search on c. `c` and `distance` are `len(rows)`×1."""
        trial = self.c_trials.new_full((len(self.c_trials), 1, 2), torch.nan)
        trial[rows] = torch.stack([c, distance], 2)
        self.c_trials = torch.cat([self.c_trials, trial], 1)[:, :MAX_ROUND_COUNT]

    def add_round(
        self,
        rows: Tensor,
        allowed: Tensor,
        score: Tensor,
        image: Tensor,
        success: Tensor,
        swapping: bool,
    ) -> None:
        """Append a `Round` to each of `rows`. The tensors hold one flattened row for each."""
        plane_shape = (-1, *self.image_shape[1:])
        maps = (
            allowed.view(plane_shape).cpu(),
            score.view(plane_shape).cpu(),
            convert_to_uint8(image).view(-1, *self.image_shape).cpu(),
        )
        for row, is_success, row_allowed, row_score, row_image in zip(
            rows.tolist(), success.flatten().tolist(), *maps, strict=True
        ):
            rounds = self.rounds[row]
            number = rounds[-1].number + 1 if rounds else 1
            if len(rounds) == self.max_round_count:  # subsample early rounds, which matter least
                del rounds[1 : self.max_round_count // 2 : 2]
            rounds.append(Round(number, row_allowed, row_score, row_image, is_success, swapping))

    def build_traces(self) -> list[Trace]:
        buffers = self.images.cpu(), self.scalars.cpu(), self.c_trials.cpu()
        traces = []
        for step_count, stride, rounds, images, scalars, trials in zip(
            self.image_step_counts.tolist(),
            self.stride.tolist(),
            self.rounds,
            *buffers,
            strict=True,
        ):
            step = torch.arange(0, step_count, stride)
            distance, margin, c, tau = scalars[: len(step)].clone().unbind(1)
            frames = images[: len(step)].clone().view(-1, *self.image_shape)
            c_trials = trials[~trials[:, 0].isnan()]
            traces.append(
                Trace(step_count, step, frames, distance, margin, c, tau, c_trials, tuple(rounds))
            )
        return traces
