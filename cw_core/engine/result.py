"""The records that an attack returns, and that its progress callback receives."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

from torch import Tensor

from cw_core.display.attack_figure import FigureRow, Prediction, paint_attack_figure
from cw_core.display.figure_files import NOTEBOOK_DPI, FigurePainter, encode_figure, write_figure
from cw_core.display.quantities import (
    NORM_NAMES,
    format_count,
    format_duration,
    format_norm_value,
    format_number,
)
from cw_core.display.tables import format_text_table, shorten_name
from cw_core.engine.problem import NORMS, Norm, compute_norm
from cw_core.errors import InputError

# The first images that a result shows. Each display says so if there are more.
MAX_TABLE_ROW_COUNT, MAX_FIGURE_ROW_COUNT, MAX_NOTEBOOK_ROW_COUNT = 10, 10, 3


@dataclass(frozen=True)
class Round:
    """One attempt of the L0 attack, with one set of allowed pixels."""

    number: int
    allowed: Tensor  # H×W, bool
    score: Tensor  # H×W: |g·δ| at `image`
    image: Tensor  # C×H×W, uint8: the round's best iterate
    success: bool
    swapping: bool  # whether frozen pixels could re-enter the set, as only in the fast solver


@dataclass(frozen=True)
class Trace:
    """One image's iterates, subsampled at a uniform stride to a bounded number of frames."""

    steps: int  # the total step count
    step: Tensor  # each frame's step index
    image: Tensor  # frames×C×H×W, uint8
    distance: Tensor
    margin: Tensor
    c: Tensor  # NaN where the solver has no c
    tau: Tensor  # NaN where the solver has no τ
    c_trials: Tensor  # trials×2: each c of the paper's L2 search, and its distance (∞ on failure)
    rounds: tuple[Round, ...]  # empty unless the norm is L0


@dataclass(frozen=True)
class Obstacle:
    """A gradient-masking diagnostic: what would defeat a naive attack, and the countermeasure."""

    # "steps" (non-differentiable operations), "singular gradient", "randomness", "surrogate",
    # "no gradient" or, from `robustness`, "broken".
    kind: str
    cause: str
    mitigation: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.mitigation}."


@dataclass(frozen=True)
class Progress:
    """The argument of `on_step`, which is called every few steps."""

    fraction: float  # an estimate, since a solver may stop early
    step: int
    index: int  # the image of the batch that the remaining fields describe
    image: Tensor  # C×H×W: the current iterate
    original: Tensor
    best: Tensor | None = None  # the nearest 8-bit adversarial image so far


@dataclass(frozen=True)
class Result:
    """One row for each image. `result[i]` is the result of image i alone, as a batch of one."""

    adversarial: Tensor  # on the 8-bit grid; on failure, the iterate with the largest margin
    success: Tensor
    distance: Tensor  # under `norm`; NaN on failure
    margin: Tensor
    c: Tensor  # NaN where the solver used no c
    trace: tuple[Trace, ...]
    original: Tensor
    original_logits: Tensor
    logits: Tensor
    targets: Tensor | None
    kappa: Tensor
    norm: Norm
    solver: str
    device: str
    seconds: float  # for the whole batch
    mask: Tensor | None = None  # N×H×W: the pixels that were allowed to change
    obstacles: tuple[Obstacle, ...] = ()
    labels: Tensor | None = None  # if untargeted, the classes to leave: as given, or predicted
    classes: tuple[str, ...] = ()  # the names of the classes, if the model has them

    def __bool__(self) -> bool:
        """Return whether the attack succeeded on every image."""
        return bool(self.success.all())

    def __len__(self) -> int:
        return len(self.success)

    def __getitem__(self, index: int | slice) -> Result:
        if not isinstance(index, slice):
            start = range(len(self))[index]
            index = slice(start, start + 1)
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        rows = {k: v[index] for k, v in values.items() if isinstance(v, Tensor) or k == "trace"}
        return replace(self, **rows)

    @property
    def delta(self) -> Tensor:
        return self.adversarial - self.original

    def compute_distances(self) -> dict[Norm, Tensor]:
        """Return ‖δ‖ under every norm, whether or not the attack succeeded."""
        delta, channel_count = self.delta.flatten(1), self.original.shape[1]
        return {norm: compute_norm(delta, norm, channel_count)[:, 0] for norm in NORMS}

    def save_figure(
        self, path: str | os.PathLike[str], classes: Sequence[str] | None = None
    ) -> None:
        """Write x + δ = x′, with predictions and distances, for each of the first ten images.

        Args:
            path: ends in .png, .svg or .pdf. An existing file is replaced.
            classes: the names, in the order of the logits. The default is the model's own.
        """
        write_figure(self.create_figure_painter(classes), path)

    def create_figure_painter(
        self, classes: Sequence[str] | None = None, max_row_count: int = MAX_FIGURE_ROW_COUNT
    ) -> FigurePainter:
        """Return the function that draws the figure of `save_figure`."""
        if not len(self):
            raise InputError("The result has no image to draw. Take a slice that is not empty.")
        row_count = min(len(self), max_row_count)
        suffix = f" (the first {row_count} of {len(self):,} are shown)" * (row_count < len(self))
        rows = [
            self[index].build_figure_row(f"Image {index}{suffix}" * (len(self) > 1), classes)
            for index in range(row_count)
        ]
        return partial(paint_attack_figure, rows)

    def build_figure_row(self, heading: str, classes: Sequence[str] | None = None) -> FigureRow:
        """Return what a figure shows of this single-image result."""
        names = self._get_class_names(classes)
        original_prediction, prediction = (
            Prediction(names[int(logits.argmax())], float(logits.softmax(1).max()))
            for logits in (self.original_logits, self.logits)
        )
        distances = self.compute_distances()
        failure = ""
        if not self.success:
            target = None if self.targets is None else shorten_name(names[self.targets], 24)
            goal = "" if target is None else f" to reach “{target}”"
            margin, kappa = (format_number(float(value)) for value in (self.margin, self.kappa))
            failure = f"The attack failed{goal}: its best margin is {margin}, with κ = {kappa}."
        return FigureRow(
            self.original[0].cpu(), self.adversarial[0].cpu(), original_prediction, prediction,
            {norm: float(distances[norm]) for norm in (self.norm, *NORMS)}, failure, heading,
        )  # fmt: skip

    def _get_class_names(self, classes: Sequence[str] | None = None) -> list[str]:
        class_count = self.logits.shape[1]
        if classes is None:
            return list(self.classes or map(str, range(class_count)))
        if isinstance(classes, str) or len(classes) != class_count:
            given = repr(classes) if isinstance(classes, str) else len(classes)
            raise InputError(f"classes must be {class_count} names, one per logit, got {given}.")
        return list(map(str, classes))

    def _repr_png_(self) -> bytes | None:
        """Return the figure that a notebook shows."""
        if not len(self):
            return None
        painter = self.create_figure_painter(max_row_count=MAX_NOTEBOOK_ROW_COUNT)
        return encode_figure(painter, "png", NOTEBOOK_DPI)

    def __repr__(self) -> str:
        """Return a table with a row for each of the first ten images."""
        names = [shorten_name(name, 20) for name in self._get_class_names()]
        rows = [
            {
                "image": str(index),
                "x": names[self.original_logits[index].argmax()],
                "target": "any" if self.targets is None else names[self.targets[index]],
                "x′": names[self.logits[index].argmax()],
                NORM_NAMES[self.norm]: format_norm_value(float(distance), self.norm)
                if self.success[index]
                else "failed",
                "margin": format_number(float(self.margin[index])),
            }
            for index, distance in enumerate(self.distance[:MAX_TABLE_ROW_COUNT])
        ]
        lines = [
            f"Result ({self.solver}, {format_duration(self.seconds)}): the attack succeeded on "
            f"{int(self.success.sum()):,} of {format_count(len(self), 'image')}",
            format_text_table(rows) if rows else "",
            f"… and {len(self) - len(rows):,} more" * (len(self) > len(rows)),
            *map(str, self.obstacles),
        ]
        return "\n".join(filter(None, lines))
