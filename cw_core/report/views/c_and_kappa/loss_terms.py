"""The two terms of ‖δ‖² + c·f along the line from x to x′, and the minimum of their sum."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from cw_core.display import colours
from cw_core.display.quantities import format_number
from cw_core.experiments.logit_path import ALPHA_EXTENSION, LogitPath
from cw_core.report.plotting.chart import Chart, Figure, build_axis
from cw_core.report.plotting.frames import Frame, subsample_indices
from cw_core.report.views.logit_path.path import ALPHA_AXIS, build_path_image

MAX_POINT_COUNT = 64


class LossDecomposition:
    """The L2 attack's loss at points x + α·δ with α ≥ 0, for each of `c_values`.

    f is shifted by κ so that its lower bound is 0, which moves no minimum.
    """

    def __init__(self, path: LogitPath, c_values: Sequence[float]) -> None:
        self.path, self.c_values = path, c_values
        candidate_indices = (path.alphas >= 0).nonzero()[:, 0]
        sampled = candidate_indices[subsample_indices(len(candidate_indices), MAX_POINT_COUNT)]
        adversarial_index = (path.alphas == 1).nonzero()[0]
        self.path_indices = torch.cat([sampled, adversarial_index]).unique()
        self.alphas = path.alphas[self.path_indices]
        deltas = path.images[self.path_indices] - path.result.original
        self.squared_norms = deltas.flatten(1).square().sum(1)
        f = (path.result.kappa - path.margins[self.path_indices]).relu()
        self.is_adversarial = f == 0
        # These two have a row for each c, and a column for each point.
        self.weighted_f = torch.tensor(c_values)[:, None] * f
        self.losses = self.squared_norms + self.weighted_f
        # Descent from x ends in the first local minimum, which need not be the global one.
        self.local_minima = pad(self.losses.diff() > 0, (0, 1), value=True).int().argmax(1)
        self.global_minima = self.losses.argmin(1)
        # If f increases at first, x is a local minimum for every c, so show the global minimum.
        self.can_descent_succeed = bool(self.is_adversarial[self.local_minima].any())
        self.displayed_minima = (
            self.local_minima if self.can_descent_succeed else self.global_minima
        )

    @property
    def initial_frame_index(self) -> int:
        """The index of the c whose minimum is nearest to α = 0.5."""
        return int((self.alphas[self.displayed_minima] - 0.5).abs().argmin())

    def describe(self) -> str:
        """State the smallest c at which the local and the global minimum are adversarial."""
        local_c = self._find_first_successful_c(self.local_minima)
        global_c = self._find_first_successful_c(self.global_minima)
        c_range = f"from c = {local_c:g} on" if local_c else f"for no c up to {self.c_values[-1]:g}"
        summary = (
            f"On the line from x to x′, the loss’s first local minimum is adversarial {c_range}."
        )
        if global_c and global_c != local_c:
            summary += f" Its global minimum is adversarial from c = {global_c:g} on."
        return summary

    def _find_first_successful_c(self, minima: Tensor) -> float | None:
        pairs = zip(self.c_values, minima, strict=True)
        return next((c for c, point_index in pairs if self.is_adversarial[point_index]), None)

    def build_animation(
        self, class_names: Sequence[str], chart_name: str
    ) -> tuple[Figure, list[Frame]]:
        """Return the chart of the loss terms against α, and a frame for each c."""
        # The y axis fits the whole curve of the first c whose minimum is adversarial.
        first_success = int(self.is_adversarial[self.displayed_minima].int().argmax())
        max_loss = max(self.squared_norms[self.alphas == 1], self.weighted_f[first_success, 0])
        chart, y_limit = Chart(360, top=24), 1.6 * float(max_loss)
        panel = chart.add_panel(
            ALPHA_AXIS | {"range": [-0.02, 1 + ALPHA_EXTENSION]},
            build_axis("loss", range=[-0.03 * y_limit, y_limit]),
        )
        boundary_label = "the margin reaches κ" if self.path.result.kappa else "decision boundary"
        panel.add_reference_line(boundary_label, x=float(self.alphas[self.is_adversarial][0]))
        options = {"showlegend": True, "hoverinfo": "skip"}
        panel.add_line(
            self.alphas, self.squared_norms, colours.SOURCE, 3, "solid", name="‖δ‖²", **options
        )
        f_trace = panel.add_line(self.alphas, [], colours.TARGET, 3, "solid", name="c·f", **options)
        loss_trace = panel.add_line(
            self.alphas, [], colours.OURS, 5, "solid", name="the loss, ‖δ‖² + c·f", **options
        )
        label = "its first local minimum" if self.can_descent_succeed else "its global minimum"
        minimum_trace = panel.add_markers([], [], colours.OURS, 18, "circle", name=label, **options)
        x, delta = self.path.result.original[0], self.path.result.delta[0]

        def build_frame(c_index: int, c: float) -> Frame:
            point_index, losses = int(self.displayed_minima[c_index]), self.losses[c_index]
            alpha, path_index = float(self.alphas[point_index]), int(self.path_indices[point_index])
            image = build_path_image(self.path, path_index, class_names, x, delta)._replace(
                title=f"The image at the minimum, α = {format_number(alpha)}",
                is_failure=not self.is_adversarial[point_index],
            )
            updates = {
                f_trace: {"y": _round_values(self.weighted_f[c_index])},
                loss_trace: {"y": _round_values(losses)},
                minimum_trace: {"x": [alpha], "y": [float(losses[point_index])]},
            }
            return Frame([image], position_label=f"c = {c:g}", trace_updates={chart_name: updates})

        return chart.build_figure(), [build_frame(i, c) for i, c in enumerate(self.c_values)]


def _round_values(values: Tensor) -> list[float]:
    """Round `values` to four significant figures, which shortens the frames' JSON."""
    return [float(f"{value:.4g}") for value in values.tolist()]
