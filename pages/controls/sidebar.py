"""The controls that all pages share.

A control that the view ignores is hidden. Its query parameter is kept for the other pages.
"""

from collections.abc import Mapping
from typing import Any, cast

import streamlit as st

from cw_core.display.quantities import NORM_NAMES
from cw_core.engine.problem import Norm
from cw_core.models.counterparts import find_training_norm
from cw_core.models.registry import find_cards
from pages.controls.image_input import load_image, select_image
from pages.controls.mask import select_mask
from pages.controls.query_params import QueryParams, make_choice_parser, make_number_parser
from pages.controls.settings import AttackSettings, ViewConfig
from pages.controls.sliders import build_c_slider, build_kappa_slider
from pages.controls.targets import resolve_target, select_target
from pages.jobs.models import LoadedModel
from pages.rendering import render_text
from pages.viewer import ImageViewer

NORM_CONTROL_LABELS = {
    "l2": "Norm: L2 is the Euclidean distance",
    "l0": "Norm: L0 counts the changed pixels",
    "linf": "Norm: L∞ is the largest change",
}
SOLVER_LABELS = {"fast": "Fast", "paper": "Paper"}
SOLVER_HELP = (
    "**Paper** is the published algorithm. It runs a full gradient descent for each value of c or "
    "τ, or each set of pixels. **Fast** solves the same problem by adjusting them at every step."
)


def select_attack_settings(
    params: QueryParams, loaded_model: LoadedModel, view_config: ViewConfig
) -> AttackSettings:
    """Render all controls below the model's, and return their values."""
    enabled_controls, image_count = view_config.enabled_controls, view_config.image_count
    ignored_controls = view_config.views[view_config.view_name].ignored_controls
    image_name = select_image(params, loaded_model, image_count, "image" not in ignored_controls)
    image = load_image(image_name, loaded_model)
    logits = loaded_model.compute_logits(image)
    if enabled_controls:
        st.html("<hr>")
    target_name = select_target(params, loaded_model, "target" in enabled_controls, image_count > 1)
    target = resolve_target(target_name, logits, int(image_name) if image_name.isdecimal() else 0)
    norm = _select_norm(params, view_config, loaded_model)
    kappa, c = _select_kappa_and_c(params, loaded_model.logit_scale, view_config)
    solver = _select_solver(params, "solver" in enabled_controls, c)
    mask = select_mask(params, image, "region" in enabled_controls)
    return AttackSettings(
        params=params,
        view_config=view_config,
        loaded_model=loaded_model,
        image=image,
        image_name=image_name,
        label=loaded_model.get_label(image_name),
        logits=logits,
        target=target,
        target_name=target_name,
        norm=norm,
        kappa=kappa,
        c=c,
        solver=solver,
        mask=mask,
    )


def _render_segmented_control(label: str, options: Mapping[str, str], **kwargs: Any) -> None:
    st.segmented_control(
        label, options, format_func=options.__getitem__, required=True, width="stretch", **kwargs
    )


def _select_norm(params: QueryParams, view_config: ViewConfig, loaded_model: LoadedModel) -> Norm:
    default_norm: str = view_config.views[view_config.view_name].initial_norm
    if default_norm == "training":
        default_norm = find_training_norm(loaded_model.card, find_cards()[0])
    norm = params.read_value("norm", make_choice_parser(NORM_NAMES), default_norm)
    if "norm" not in view_config.enabled_controls:
        return view_config.default_norm
    render_text(NORM_CONTROL_LABELS[norm], "label")
    binding = params.bind_widget("norm", norm)
    _render_segmented_control("Norm", NORM_NAMES, label_visibility="collapsed", **binding)
    return cast(Norm, norm)


def _select_kappa_and_c(
    params: QueryParams, logit_scale: float, view_config: ViewConfig
) -> tuple[float, float | None]:
    enabled_controls = view_config.enabled_controls
    parse_c = make_number_parser(1e-6 / logit_scale, 1e6 / logit_scale)
    kappa = params.read_value("kappa", make_number_parser(0, 100 * logit_scale), 0.0)
    c = params.read_value("c", lambda text: None if text == "auto" else parse_c(text), None)
    kappa = kappa if "kappa" in enabled_controls else 0.0
    c = c if "c" in enabled_controls else None
    inline_sliders = view_config.views[view_config.view_name].inline_sliders
    sliders = [
        slider
        for slider in (build_kappa_slider(logit_scale, kappa), build_c_slider(logit_scale, c))
        if slider.name in enabled_controls and slider.name not in inline_sliders
    ]
    if sliders:
        ImageViewer(f"{params.page_name}-settings", sliders)
    elif "kappa" in inline_sliders:
        st.html('<div class="slider-dock"></div>')  # see slider_dock.js
    return kappa, c


def _select_solver(params: QueryParams, is_enabled: bool, c: float | None) -> str:
    solver = params.read_value("solver", make_choice_parser(SOLVER_LABELS), "fast")
    if not is_enabled:
        return "fast"
    label = "Solver: a fixed c needs the paper’s" if c else "Solver"
    binding = params.bind_widget("solver", "paper" if c else solver)
    _render_segmented_control(label, SOLVER_LABELS, help=SOLVER_HELP, disabled=bool(c), **binding)
    return "fast" if c else solver
