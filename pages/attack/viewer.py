"""The Attack page's viewers: the result, with previews during a drag, and the descent."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from cw_core import size_policy
from cw_core.engine.result import Progress, Result
from cw_core.experiments import scales
from cw_core.experiments.minimum_c import find_minimum_c
from cw_core.experiments.preview import run_preview_attack
from cw_core.report.plotting.frames import Frame
from cw_core.report.views.attack.descent import build_descent_frames
from cw_core.report.views.attack.result import (
    build_attack_frame,
    build_preview_frame,
    build_progress_frame,
    describe_for_beginners,
)
from pages.attack.series import build_slider_frame, build_sliders, poll_series
from pages.controls import AttackSettings, query_params
from pages.controls.examples import EXAMPLES
from pages.controls.mask import build_mask_brush, convert_layer_to_mask
from pages.jobs import poll_background_job, run_preview_job
from pages.jobs.cache import memoize_with_lock
from pages.shell.attacks import run_attack
from pages.viewer import ImageViewer, PointerState, SliderMark

_get_progress_frame = memoize_with_lock(build_progress_frame)
_get_descent_frames = memoize_with_lock(build_descent_frames)


def render_attack(settings: AttackSettings) -> tuple[Result, Result] | None:
    """Run and show the attack. Return its result, and the result with an automatic c.

    If a drag has interrupted the attack, show only previews, and return None.
    """
    is_example = query_params.get_current_params() in EXAMPLES.values()
    sliders = build_sliders(settings, is_example)
    brush = build_mask_brush(settings.image, settings.mask)
    viewer = ImageViewer(
        "attack", sliders, brush, enable_inspection_tools=True, is_interruptible=True
    )
    if pointer := viewer.get_interrupting_drag():
        reference = run_preview_job(
            run_preview_attack, settings.model, settings.image, None, **settings.attack_kwargs
        )
        compute_preview = partial(_compute_drag_preview, settings, reference)
        poll = partial(poll_series, settings, None)
        viewer.show_frame(compute_preview(pointer), compute_preview, poll_series=poll)
        return None

    def show_progress(progress: Progress) -> None:
        viewer.show_preview(
            _get_progress_frame(progress, settings.logits, settings.target, settings.classes)
        )

    is_slow = size_policy.SHOW_INTERMEDIATE_RESULTS.select(settings.image.shape)
    result = run_attack(settings, show_progress if is_slow or settings.solver == "paper" else None)
    frame = _get_result_frame(result, settings.classes, is_example)
    auto_c_result = result
    if settings.c is not None:
        if is_slow:  # the second attack takes several seconds
            viewer.show_preview(frame)
        auto_c_result = run_attack(replace(settings, c=None))
    viewer.show_frame(
        frame,
        partial(_compute_drag_preview, settings, auto_c_result),
        partial(_compute_slider_marks, settings, auto_c_result),
        partial(poll_series, settings, auto_c_result),
    )
    return result, auto_c_result


def render_descent(result: Result) -> None:
    viewer = ImageViewer("descent", max_image_width=200)
    viewer.show_player(_get_descent_frames(result), "Step of the descent")


@memoize_with_lock
def _get_result_frame(result: Result, classes: Sequence[str], is_example: bool) -> Frame:
    frame = build_attack_frame(result, classes)
    if is_example and result.success and result.norm == "l2":
        return replace(frame, summary=describe_for_beginners(result, classes))
    return frame


def _compute_drag_preview(
    settings: AttackSettings, auto_c_result: Result, pointer: PointerState
) -> Frame:
    if pointer.control_name == "brush":
        settings = replace(settings, mask=convert_layer_to_mask(pointer.layer))
    elif pointer.control_name == "kappa":
        settings = replace(settings, kappa=float(pointer.option))
    else:
        settings = replace(settings, c=None if pointer.option == "auto" else float(pointer.option))
    preview = run_preview_job(
        run_preview_attack, settings.model, settings.image, auto_c_result, **settings.attack_kwargs
    )
    if pointer.control_name == "brush":
        return build_preview_frame(preview, settings.classes)
    return build_slider_frame(preview, settings.classes, pointer.control_name, pointer.option)


def _compute_slider_marks(
    settings: AttackSettings, auto_c_result: Result, should_run: bool
) -> Mapping[str, SliderMark] | None:
    """Return a mark at the minimum c that succeeds, or None while that search is pending.

    There is no mark for L0 or L∞, where success does not depend on c, nor for large images, whose
    descents are too slow for a search.
    """
    if not size_policy.SEARCH_MINIMUM_C.select(settings.image.shape) or settings.norm != "l2":
        return {}
    if not auto_c_result.success or not 0 < (auto_c := float(auto_c_result.c)) < math.inf:
        return {}
    slider_values = scales.list_c_values(settings.loaded_model.logit_scale)
    c_values = [c for c in slider_values if auto_c / 2 < c < 50 * auto_c]
    kwargs = {k: v for k, v in settings.attack_kwargs.items() if k not in ("c", "solver")}
    job = partial(find_minimum_c, settings.model, settings.image, c_values, **kwargs)
    if (minimum_c := poll_background_job(job, should_run)) is None:
        return None
    if minimum_c == math.inf:
        return {}
    return {"c": SliderMark(f"{minimum_c:g}", f"succeeds from {minimum_c:g}")}
