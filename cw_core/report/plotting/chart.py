"""Build Plotly figures from panels.

Figures are plain dictionaries, because validation and copying in Plotly's classes take longer than
an attack. `plotly.io.show` renders one in a notebook.
"""

import base64
import html
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cw_core.display import colours

type Spec = dict[str, Any]  # any part of a Plotly figure: a trace, an axis, a layout
type Figure = dict[str, Any]
type Span = tuple[float, float]  # start and end, as fractions of the figure's width or height
FONT = {"size": 14}


def escape_label(label: str, max_length: int = 22) -> str:
    """Truncate `label` to `max_length`, and escape what Plotly would parse as markup."""
    truncated = label if len(label) <= max_length else label[: max_length - 1] + "…"
    return html.escape(truncated, quote=False).replace("%", "&#37;").replace("$", "&#36;")


def encode_typed_array(values: Tensor) -> Spec:
    """Encode `values` as a Plotly typed array: int16 for integers, otherwise float32."""
    dtype = "f4" if values.is_floating_point() else "i2"
    data = base64.b64encode(values.cpu().numpy().astype(f"<{dtype}").tobytes()).decode()
    return {"dtype": dtype, "bdata": data, "shape": ",".join(map(str, values.shape))}


def format_coloured_text(text: str, colour: str) -> str:
    """Return Plotly markup for `text` in bold and in `colour`. `text` is not escaped."""
    return f"<span style='color:{colour}'><b>{text}</b></span>"


def split_span(count: int, gap: float, span: Span = (0, 1)) -> list[Span]:
    """Split `span` into `count` equal columns or rows that are `gap` apart."""
    start, end = span
    size = (end - start - gap * (count - 1)) / count
    starts = (start + index * (size + gap) for index in range(count))
    return [(part_start, min(1, part_start + size)) for part_start in starts]


def build_axis(title: str, **options: Any) -> Spec:
    """Return an axis in the common style. `options` are Plotly axis attributes."""
    title_spec = {"text": title, "font": FONT, "standoff": 6}
    log_options = (
        {"exponentformat": "power", "minorloglabels": "complete"}
        if options.get("type") == "log"
        else {}
    )
    # A draggable axis has an invisible handle, which intercepts clicks on the adjacent panel.
    defaults = {"zeroline": False, "fixedrange": True}
    return {"title": title_spec, "tickfont": FONT, **defaults, **log_options, **options}


@dataclass
class Panel:
    """One subplot of a `Chart`. The methods that add a trace return its index in the figure."""

    chart: Chart
    x_ref: str  # Plotly's ID of the axis, such as "x2"
    y_ref: str

    def add_trace(self, **trace: Any) -> int:
        """Add a trace with these Plotly attributes. Tensors are encoded as typed arrays."""
        arrays = {
            name: encode_typed_array(value)
            for name, value in trace.items()
            if isinstance(value, Tensor)
        }
        self.chart.data.append(
            {"showlegend": False, **trace, **arrays, "xaxis": self.x_ref, "yaxis": self.y_ref}
        )
        return len(self.chart.data) - 1

    def add_line(
        self, x: Any, y: Any, colour: str, width: float = 3, dash: str = "solid", **trace: Any
    ) -> int:
        style = {"color": colour, "width": width, "dash": dash}
        return self.add_trace(
            **{"type": "scatter", "mode": "lines", "name": "", **trace}, x=x, y=y, line=style
        )

    def add_markers(
        self, x: Any, y: Any, colour: Any, size: float = 12, symbol: Any = "circle", **trace: Any
    ) -> int:
        style = {"color": colour, "size": size, "symbol": symbol}
        return self.add_trace(
            **{"type": "scatter", "mode": "markers", "name": "", **trace}, x=x, y=y, marker=style
        )

    def add_reference_line(
        self,
        label: str = "",
        x: float | None = None,
        y: float | None = None,
        colour: str = colours.NEUTRAL,
    ) -> None:
        """Add a dotted line across the panel: vertical at `x`, or else horizontal at `y`."""
        endpoints: Spec
        label_position: Spec
        if x is None:
            x_domain = f"{self.x_ref} domain"
            endpoints = {"xref": x_domain, "x0": 0, "x1": 1, "yref": self.y_ref, "y0": y, "y1": y}
            label_position = {"textposition": "start", "yanchor": "bottom"}
        else:
            y_domain = f"{self.y_ref} domain"
            endpoints = {"xref": self.x_ref, "x0": x, "x1": x, "yref": y_domain, "y0": 0, "y1": 1}
            label_position = {"textposition": "end", "textangle": 0, "yanchor": "bottom"}
        style = {"color": colour, "width": 1.5, "dash": "dot"}
        label_spec = {"text": label, "font": {**FONT, "color": colour}, **label_position}
        self.chart.layout["shapes"].append(
            {"type": "line", "line": style, "label": label_spec, **endpoints}
        )

    def add_annotation(self, text: str, x: float, y: float, **options: Any) -> None:
        """Add `text` at (x, y), in data coordinates unless `options` sets `xref` or `yref`."""
        self.chart.layout["annotations"].append(
            {
                "text": text,
                "x": x,
                "y": y,
                "xref": self.x_ref,
                "yref": self.y_ref,
                "showarrow": False,
                "font": FONT,
                **options,
            }
        )

    def add_caption(self, text: str, below: bool = False, size: int = 16, shift: int = 2) -> None:
        """Centre `text` in font `size`, `shift` pixels above the panel or `below` it."""
        position = (
            {"yanchor": "top", "yshift": -shift}
            if below
            else {"yanchor": "bottom", "yshift": shift}
        )
        self.add_annotation(
            text,
            0.5,
            int(not below),
            xref=f"{self.x_ref} domain",
            yref=f"{self.y_ref} domain",
            font={"size": size},
            **position,
        )


class Chart:
    """A builder for one figure.

    Args:
        height: the height of the figure, in pixels.
        top: the top margin, in pixels.
        bottom: the bottom margin, in pixels.
        layout: Plotly layout attributes, which replace the defaults.
    """

    def __init__(self, height: int, top: int = 34, bottom: int = 10, **layout: Any) -> None:
        self.data: list[Spec] = []
        self.layout: Spec = {
            "height": height,
            "margin": {"l": 4, "r": 4, "t": top, "b": bottom},
            "template": {"layout": {}},  # Streamlit inserts its theme here
            "font": FONT,
            "legend": {
                "orientation": "h",
                "font": FONT,
                "yref": "container",
                "y": 0,
                "yanchor": "bottom",
            },
            "hoverlabel": {"font": FONT},
            "dragmode": False,
            "shapes": [],
            "annotations": [],
            **layout,
        }
        self._panel_count = 0

    def add_panel(
        self,
        x_axis: Spec,
        y_axis: Spec,
        title: str = "",
        columns: Span = (0, 1),
        rows: Span = (0, 1),
    ) -> Panel:
        """Add a panel that spans `columns` from the left and `rows` from the bottom."""
        self._panel_count += 1
        suffix = str(self._panel_count) if self._panel_count > 1 else ""
        panel = Panel(self, f"x{suffix}", f"y{suffix}")
        self.layout[f"xaxis{suffix}"] = {"domain": columns, "anchor": panel.y_ref, **x_axis}
        self.layout[f"yaxis{suffix}"] = {"domain": rows, "anchor": panel.x_ref, **y_axis}
        if columns[0] == 0 and y_axis.get("title", {}).get("text"):
            self.layout["margin"]["l"] = 64  # with the automatic margin, title and ticks overlap
        if title:
            panel.add_caption(title)
        return panel

    def add_equal_aspect_panel(
        self,
        x_axis: Spec,
        y_axis: Spec,
        title: str = "",
        columns: Span = (0, 1),
        rows: Span = (0, 1),
    ) -> Panel:
        """Add a panel whose two axes have the same scale."""
        defaults = {"constrain": "domain", "showgrid": False}
        panel = self.add_panel(defaults | x_axis, defaults | y_axis, title, columns, rows)
        self.layout["yaxis" + panel.y_ref[1:]]["scaleanchor"] = panel.x_ref
        return panel

    def add_image_panel(
        self,
        title: str = "",
        columns: Span = (0, 1),
        rows: Span = (0, 1),
        vertical_align: str = "middle",
    ) -> Panel:
        """Add a panel with hidden axes, square pixels, and row 0 at the top."""
        y_axis = {"visible": False, "autorange": "reversed", "constraintoward": vertical_align}
        return self.add_equal_aspect_panel({"visible": False}, y_axis, title, columns, rows)

    def build_figure(self) -> Figure:
        return {"data": self.data, "layout": self.layout}
