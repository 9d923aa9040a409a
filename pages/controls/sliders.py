"""The sliders for κ and c. They belong to the sidebar, or to a viewer that previews a drag."""

from collections.abc import Iterable

from cw_core.experiments.scales import list_c_values, list_kappa_values
from pages.controls.query_params import update_params
from pages.viewer import Slider


def _format_options(values: Iterable[float], current_value: float | None) -> list[str]:
    """Return `values` as sorted labels, adding `current_value`, which a URL can set freely."""
    return [
        f"{value:g}" for value in sorted({*values, *([current_value] if current_value else [])})
    ]


def build_kappa_slider(logit_scale: float, kappa: float) -> Slider:
    label = "κ: required margin"
    options = _format_options(list_kappa_values(logit_scale), kappa)
    return Slider("kappa", label, options, f"{kappa:g}", lambda option: update_params(kappa=option))


def build_c_slider(logit_scale: float, c: float | None) -> Slider:
    label = "c: weight of misclassification"
    options = ["auto", *_format_options(list_c_values(logit_scale), c)]
    value = f"{c:g}" if c else "auto"
    return Slider("c", label, options, value, lambda option: update_params(c=option))
