"""Run a grid of attacks, and record one trial for each setting."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from cw_core.engine.result import Progress, Result
from cw_core.engine.search.runner import ProgressCallback

# Maps each setting to an attack, which is called as `run_attack(images, targets, **keywords)`.
# The keywords are `on_step` and, optionally, `labels`.
type ExperimentGrid[Setting] = Mapping[Setting, partial[Result]]


@dataclass(frozen=True)
class Trial[Setting]:
    """The results of one setting of a grid, including the failures and the arguments used."""

    setting: Setting
    results: tuple[Result, ...]  # one for each batch of images

    def __len__(self) -> int:
        return sum(map(len, self.results))

    @property
    def first_result(self) -> Result:
        """The result for the first image."""
        return self.results[0][0]

    @property
    def success(self) -> Tensor:
        return torch.cat([result.success for result in self.results])

    @property
    def distance(self) -> Tensor:
        """The distance for each image, which is NaN on failure."""
        return torch.cat([result.distance for result in self.results])

    @property
    def success_count(self) -> int:
        return int(self.success.sum())

    @property
    def success_rate(self) -> float:
        return self.success_count / len(self)

    @property
    def mean_distance(self) -> float:
        """The mean over the successes, or NaN if there are none."""
        return float(self.distance.nanmean())

    @property
    def seconds(self) -> float:
        return sum(result.seconds for result in self.results)


def run_trials[Setting](
    grid: ExperimentGrid[Setting],
    images: Tensor,
    targets: Tensor | None,
    on_step: ProgressCallback | None = None,
) -> list[Trial[Setting]]:
    """Run every attack of `grid` on the same batch.

    Args:
        grid: the attacks, by setting.
        images: N×C×H×W.
        targets: N class indices, or None for untargeted attacks.
        on_step: a progress callback, whose `fraction` covers the whole grid.
    """

    def report_progress(completed_count: int, progress: Progress) -> None:
        if on_step:
            on_step(replace(progress, fraction=(completed_count + progress.fraction) / len(grid)))

    return [
        Trial(setting, (run_attack(images, targets, on_step=partial(report_progress, index)),))
        for index, (setting, run_attack) in enumerate(grid.items())
    ]


def group_results[Setting](
    settings: Iterable[Setting], results: Sequence[Result]
) -> list[Trial[Setting]]:
    """Group the results of a running experiment into trials that all cover the same images.

    Args:
        settings: the keys of the grid, in order.
        results: the results so far, ordered by batch and then by setting. An incomplete batch is
            dropped, unless it is the first.
    """
    settings = list(settings)
    setting_count = len(settings)
    batch_count = max(1, len(results) // setting_count)
    return [
        Trial(setting, tuple(results[index : batch_count * setting_count : setting_count]))
        for index, setting in enumerate(settings[: len(results)])
    ]
