"""A manual attack: the student paints, and the prediction updates during each stroke."""

import streamlit as st
lazy from torch import Tensor

from cw_core.experiments.manual_attack import evaluate_attempt
from cw_core.report.formatting import describe_result
from cw_core.report.plotting.frames import Frame
from cw_core.report.views.your_turn import build_attempt_frame
from pages.controls import AttackSettings
from pages.controls.views import SEGMENTED_CONTROL_KWARGS
from pages.jobs import run_preview_job
from pages.rendering import render_text
from pages.shell.attacks import run_attack
from pages.shell.layout import run_page
from pages.shell.reports import render_next_steps
from pages.viewer import Brush, ImageViewer

BRUSH_INCREMENTS = {"White": 255, "Lighten": 50, "Darken": -50, "Black": -255}  # out of 255
HINT_LABELS = {
    "change": "Your perturbation",
    "gradient": "The gradient",
    "answer": "C&W’s perturbation",
}


def render_page(settings: AttackSettings) -> None:
    reference_result, x = run_attack(settings), settings.image[0]
    if reference_result.success and not reference_result.delta.any():
        return render_text(describe_result(reference_result, settings.classes))
    hint = settings.params.render_choice(
        st.segmented_control, "Second image", "peek", HINT_LABELS, **SEGMENTED_CONTROL_KWARGS
    )
    stored_x, stored_painting = st.session_state.get("painting", (x, x))
    painting = stored_painting if stored_x.equal(x) else x

    def store_painting(layer: Tensor) -> None:
        st.session_state["painting"] = x, layer

    def build_frame(image: Tensor) -> Frame:
        attempt = run_preview_job(
            evaluate_attempt, settings.model, reference_result, image, hint == "gradient"
        )
        return build_attempt_frame(attempt, reference_result, settings.classes, hint == "answer")

    radius = 0.5 if settings.norm == "l0" else x.shape[-1] / 28
    brush = Brush(painting, BRUSH_INCREMENTS, radius, store_painting, {"Start again": x})
    ImageViewer("manual-attack", brush=brush, max_image_width=300).show_frame(
        build_frame(painting),
        lambda pointer: build_frame(painting if pointer.layer is None else pointer.layer),
    )
    render_text(
        "Paint with a mouse or a finger, or hold Space and use the arrow keys. C&W follows the "
        "gradient, which shows how changing each pixel would raise the margin.",
        "note",
    )
    return render_next_steps(settings, [reference_result])


run_page("your_turn", render_page, ("peek",))
