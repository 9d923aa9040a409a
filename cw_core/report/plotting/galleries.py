"""Figures that show many adversarial images."""

import textwrap
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from cw_core.display import colours
from cw_core.engine.result import Result
from cw_core.report.formatting import format_outcome
from cw_core.report.plotting.chart import (
    Chart,
    Figure,
    build_axis,
    escape_label,
    format_coloured_text,
    split_span,
)
from cw_core.report.plotting.images import add_png, create_thumbnail, render_perturbation

FIGURE_WIDTH = 900  # in pixels, on a projector


def wrap_label(label: str, width: int) -> str:
    """Escape `label` for Plotly, and wrap it to at most five lines of `width` characters."""
    lines = textwrap.wrap(label, width, max_lines=5)
    return "<br>".join(escape_label(line, width) for line in lines)


def format_outcome_label(result: Result) -> str:
    """Return `format_outcome(result)` as Plotly markup that highlights a failure."""
    if result.success:
        return format_outcome(result)
    return format_coloured_text("failed", colours.FAILURE)


def build_image_strip(
    results: Sequence[Result],
    titles: Sequence[str],
    captions: Sequence[str],
    max_image_side: int = 125,
) -> Figure:
    """Return a figure with one column for each result: x′ above δ, which is normalised separately.

    Args:
        results: single-image results.
        titles: Plotly markup to show above each column.
        captions: Plotly markup to show below each column.
        max_image_side: in pixels, at the base type size.
    """
    image_side = min(max_image_side, FIGURE_WIDTH // len(results))
    top_margin, bottom_margin = (
        10 + 19 * (1 + max(text.count("<br>") for text in texts)) for texts in (titles, captions)
    )
    chart = Chart(2 * image_side + top_margin + bottom_margin, top_margin, bottom_margin)
    chart.layout["margin"]["l"] = 24
    for result, title, caption, columns in zip(
        results, titles, captions, split_span(len(results), 0.008), strict=True
    ):
        image_panel = chart.add_image_panel("", columns, (0.51, 1), vertical_align="bottom")
        delta_panel = chart.add_image_panel("", columns, (0, 0.49), vertical_align="top")
        add_png(image_panel, create_thumbnail(result.adversarial[0]))
        add_png(delta_panel, render_perturbation(result.delta[0]))
        image_panel.add_caption(title, size=15)
        delta_panel.add_caption(caption, below=True, size=14)
        if columns[0] == 0:
            for panel, label in ((image_panel, "x′"), (delta_panel, "δ, magnified")):
                domain_refs = {"xref": f"{panel.x_ref} domain", "yref": f"{panel.y_ref} domain"}
                panel.add_annotation(label, 0, 0.5, xanchor="right", textangle=-90, **domain_refs)
    return chart.build_figure()


def build_image_grid(
    results: Sequence[Sequence[Result]],
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    axis_titles: tuple[str, str],
) -> Figure:
    """Return a grid of x′. Its second trace has a clickable point per cell, in row-major order.

    Args:
        results: single-image results, indexed by row and then by column.
        row_labels: Plotly markup for each row.
        column_labels: Plotly markup for each column.
        axis_titles: the title of the rows, then that of the columns.
    """
    cells = [
        [pad(create_thumbnail(result.adversarial[0]), (1, 1, 1, 1), value=0.5) for result in row]
        for row in results
    ]
    row_count, column_count = len(row_labels), len(column_labels)
    height, width = cells[0][0].shape[1:]
    x_centres = [(column + 0.5) * width - 0.5 for column in range(column_count)]
    y_centres = [(row + 0.5) * height - 0.5 for row in range(row_count)]
    top_margin = 60 + 17 * max(label.count("<br>") for label in column_labels)
    cell_side = 76 if column_count > 7 else 115  # in screen pixels
    chart = Chart(
        top_margin + 10 + cell_side * row_count,
        top_margin,
        clickmode="event+select",
        hovermode="closest",
        hoverdistance=cell_side,
    )
    row_title, column_title = axis_titles
    panel = chart.add_equal_aspect_panel(
        build_axis(
            column_title,
            side="top",
            tickvals=x_centres,
            ticktext=list(column_labels),
            tickangle=0 if max(map(len, column_labels)) < 5 or column_count < 8 else -35,
            range=[-0.5, width * column_count - 0.5],
        ),
        build_axis(
            row_title,
            tickvals=y_centres,
            ticktext=list(row_labels),
            range=[height * row_count - 0.5, -0.5],
        ),
    )
    add_png(panel, torch.cat([torch.cat(row, 2) for row in cells], 1))
    flat_results = [result for row in results for result in row]
    panel.add_markers(
        x_centres * row_count,
        [y for y in y_centres for _ in x_centres],
        ["rgba(0,0,0,0)" if result.success else colours.FAILURE for result in flat_results],
        size=20,
        symbol="x",
        text=list(map(format_outcome, flat_results)),
        hovertemplate="%{text}<extra></extra>",
    )
    return chart.build_figure()
