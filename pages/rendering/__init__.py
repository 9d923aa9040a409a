"""Text, chart and table elements for any page."""

from pages.rendering.elements import render_chart, render_csv_button, render_table, render_text

__all__ = ["render_chart", "render_csv_button", "render_table", "render_text"]
