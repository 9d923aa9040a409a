"""Series: a preview for every value of κ or c, which the browser shows during a drag.

A series is solved once in the background for all sessions. That of a bundled sample on a bundled
network is also stored on disk.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from cw_core import size_policy
from cw_core.engine.preemption import offer_preemption
from cw_core.engine.result import Result
from cw_core.experiments.kappa_continuation import iter_kappa_continuation
from cw_core.experiments.preview import iter_preview_attacks
from cw_core.models.cards import get_card_version
from cw_core.report.plotting.frames import Frame
from cw_core.report.views.attack.result import build_preview_frame
from pages.controls import AttackSettings
from pages.controls.sliders import build_c_slider, build_kappa_slider
from pages.jobs import poll_background_job
from pages.jobs.cache import compute_cache_key
from pages.jobs.disk_cache import read_cached_bytes, write_cached_bytes
from pages.jobs.models import is_bundled
from pages.viewer import Slider
from pages.viewer.encoding import encode_series

_SYMBOLS = {"kappa": "κ", "c": "c"}


def build_sliders(settings: AttackSettings, is_example: bool) -> list[Slider]:
    """Return the sliders for κ and c. The browser fetches an example's series before any drag."""
    logit_scale = settings.loaded_model.logit_scale
    sliders = (
        build_kappa_slider(logit_scale, settings.kappa),
        build_c_slider(logit_scale, settings.c),
    )
    return [_attach_series(slider, settings, is_example) for slider in sliders]


def _attach_series(slider: Slider, settings: AttackSettings, is_example: bool) -> Slider:
    if not _has_series(settings, slider.name):
        return slider
    kept_options = {"auto", slider.value, *_list_series_options(settings, slider.name)}
    identity = repr(_get_series_identity(settings, slider.name))
    return slider._replace(
        options=[option for option in slider.options if option in kept_options],
        series_id=hashlib.sha256(identity.encode()).hexdigest()[:16],
        prefetch_series=is_example or _uses_continuation(settings.image, slider.name),
    )


def _has_series(settings: AttackSettings, name: str) -> bool:
    """Return whether the series is affordable, and independent of the slider's own value."""
    if name == "c":
        return settings.norm == "l2"  # under another norm, each preview has several descents
    is_batched = size_policy.BATCHING_SAVES_TIME.select(settings.image.shape)
    return settings.c is None and (is_batched or settings.norm == "l2")


def _uses_continuation(image: Tensor, name: str) -> bool:
    return name == "kappa" and not size_policy.BATCHING_SAVES_TIME.select(image.shape)


def _list_series_options(settings: AttackSettings, name: str) -> Sequence[str]:
    logit_scale = settings.loaded_model.logit_scale
    if name == "kappa":
        return build_kappa_slider(logit_scale, 0).options
    stride = size_policy.C_SERIES_STRIDE.select(settings.image.shape)
    return build_c_slider(logit_scale, None).options[1::stride]


def _get_other_kwargs(settings: AttackSettings, name: str) -> dict[str, Any]:
    return {key: value for key, value in settings.attack_kwargs.items() if key != name}


def _get_series_identity(settings: AttackSettings, name: str) -> object:
    """Return all the settings that decide the series, as a value whose `repr` is stable."""
    card_version = get_card_version(settings.loaded_model.card)
    return compute_cache_key(
        (name, card_version, settings.image, _get_other_kwargs(settings, name))
    )


def poll_series(
    settings: AttackSettings, auto_c_result: Result | None, name: str, is_dragging: bool
) -> bytes | None:
    """Return the encoded series of the slider `name`. If it is not ready, keep computing it.

    Args:
        auto_c_result: the full attack without a fixed c, which the series of c needs.
        is_dragging: whether the slider is being dragged.
    """
    reference = auto_c_result if name == "c" else None
    if name == "c" and reference is None:
        return None
    disk_key = None
    is_sample = settings.image_name.isdecimal() and settings.mask is None
    if is_sample and is_bundled(settings.loaded_model.card):
        disk_key = _get_series_identity(settings, name), compute_cache_key(reference)
        if series := read_cached_bytes(disk_key):
            return series
    job = partial(
        _compute_series, settings.model, settings.image, reference, name,
        _list_series_options(settings, name), settings.classes, disk_key,
        **_get_other_kwargs(settings, name),
    )  # fmt: skip
    # A series takes time from live previews, which pays if it is short or has several users.
    min_holder_count = 1 if _uses_continuation(settings.image, name) else 2
    return poll_background_job(job, True, min_holder_count if is_dragging else math.inf)


def _compute_series(
    model: nn.Module,
    image: Tensor,
    reference: Result | None,
    name: str,
    options: Sequence[str],
    class_names: Sequence[str],
    disk_key: object,
    **kwargs: Any,
) -> bytes:
    values = [float(option) for option in options]
    if _uses_continuation(image, name):
        problem_kwargs = {key: kwargs[key] for key in kwargs.keys() - {"c", "solver"}}
        results = iter_kappa_continuation(model, image, values, **problem_kwargs)
    else:
        results = iter_preview_attacks(model, image, reference, name, values, **kwargs)

    def iter_frames() -> Iterator[tuple[str, Frame]]:
        for option, result in zip(options, results, strict=False):  # a continuation may end early
            offer_preemption()
            yield option, build_slider_frame(result, class_names, name, option)

    series = encode_series(iter_frames())
    if disk_key:
        write_cached_bytes(disk_key, series)
    return series


def build_slider_frame(result: Result, class_names: Sequence[str], name: str, option: str) -> Frame:
    """Return a preview's frame, which names its own value, since a slider may have moved on."""
    return build_preview_frame(result, class_names, f"{_SYMBOLS[name]} = {option}")
