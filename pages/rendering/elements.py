"""Render text, charts and tables. Text is HTML-escaped, and is never parsed as Markdown."""

import html
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import plotly.graph_objects as go
import streamlit as st

from cw_core.report.export import format_csv
from cw_core.report.plotting.chart import Figure
from pages.rendering.settings_id import get_settings_id

type TextKind = Literal["finding", "note", "notice", "error", "label"]


def render_text(text: str, kind: TextKind = "finding") -> None:
    """Render `text` as a paragraph whose CSS class is `kind`. Glossary terms get tooltips."""
    role = ' role="alert"' if kind == "error" else ""
    st.html(f'<p class="{kind}"{role}>{html.escape(text)}</p>')


class _UnvalidatedFigure(go.Figure):  # type: ignore[misc]
    """Skips Plotly's validation, which Streamlit runs on a dictionary but not on a `go.Figure`."""

    def __init__(self, figure: Figure) -> None:
        self._figure = figure

    def to_dict(self) -> Figure:
        return self._figure


def render_chart(
    figure: Figure,
    name: str,
    alt: str,
    is_wide: bool = False,
    is_linked: bool = False,
    **selection_kwargs: Any,
) -> Any:
    """Render a chart whose toolbar only saves images, and return `st.plotly_chart`'s value.

    Args:
        figure: the Plotly specification.
        name: the widget key, and the file name of a saved image.
        alt: the description for screen readers.
        is_wide: whether to scroll horizontally on a narrow screen instead of shrinking.
        is_linked: whether a viewer's frames update it. Only those of the same settings can.
        selection_kwargs: `on_select` and `selection_mode`, for `st.plotly_chart`.
    """
    if is_linked:
        figure = figure | {"layout": figure["layout"] | {"meta": get_settings_id()}}
    config = {
        "modeBarButtons": [["toImage"]],
        "displaylogo": False,
        "toImageButtonOptions": {"filename": name, "scale": 3},
    }
    with st.container(key=f"{'wide' if is_wide else 'fitted'}-{name}"):
        return st.plotly_chart(
            _UnvalidatedFigure(figure), key=name, alt=alt, config=config, **selection_kwargs
        )


def render_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Render `rows` as an HTML table, with the keys of the first row as its header."""

    def format_row(tag: str, values: Sequence[object]) -> str:
        cells = "".join(f"<{tag}>{html.escape(str(value))}</{tag}>" for value in values)
        return f"<tr>{cells}</tr>"

    header = format_row("th", list(rows[0]))
    body = "".join(format_row("td", list(row.values())) for row in rows)
    st.html(f'<div class="table"><table>{header}{body}</table></div>')


def render_csv_button(rows: Sequence[Mapping[str, object]], name: str) -> None:
    """Render a button that downloads `rows` as `{name}.csv`."""
    st.download_button(
        "Download as CSV",
        format_csv(rows).encode("utf-8-sig"),
        f"{name}.csv",
        key=f"{name}.csv",
        on_click="ignore",
        type="tertiary",
        icon=":material/download:",
    )
