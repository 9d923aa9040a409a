"""Pinning one attack, to compare it with the following ones."""

from dataclasses import replace
from typing import NamedTuple

import streamlit as st

from cw_core.display.quantities import NORM_NAMES, format_count, format_number
from cw_core.engine.result import Result
from cw_core.report.formatting import format_class
from cw_core.report.plotting.frames import Frame
from cw_core.report.views.attack.comparison import (
    AttackRecord,
    Setting,
    build_attack_record,
    build_difference_table,
    describe_differences,
)
from cw_core.report.views.attack.result import build_attack_frame
from pages.controls import AttackSettings
from pages.jobs.cache import compute_cache_key
from pages.rendering import render_csv_button, render_table, render_text
from pages.viewer import ImageViewer

_PINNED_KEY = "pinned"


class _PinnedAttack(NamedTuple):
    frame: Frame
    record: AttackRecord


def _build_record(settings: AttackSettings, result: Result) -> AttackRecord:
    target, mask, image_name = settings.target, settings.mask, settings.image_name
    target_text = "any other class" if target is None else format_class(settings.classes, target)
    image_text = f"number {image_name}" if image_name.isdecimal() else image_name
    mask_text = "none" if mask is None else format_count(int(mask.sum()), "pixel")
    values = {
        "network": Setting(settings.loaded_model.card.name),
        "image": Setting(image_text.replace("own", "your own"), compute_cache_key(settings.image)),
        "target": Setting(target_text),
        "norm": Setting(NORM_NAMES[settings.norm]),
        "κ": Setting(format_number(settings.kappa), settings.kappa),
        "c": Setting("auto" if settings.c is None else format_number(settings.c), settings.c),
        "solver": Setting("fast" if result.solver == "fast" else "the paper’s"),
        "mask": Setting(mask_text, compute_cache_key(mask)),
    }
    return build_attack_record(values, result)


def render_pin_button(settings: AttackSettings, result: Result) -> None:
    def toggle_pin() -> None:
        if not st.session_state.pop(_PINNED_KEY, None):
            frame = build_attack_frame(result, settings.classes)
            frame = replace(frame, summary=f"Pinned: {frame.summary}")
            st.session_state[_PINNED_KEY] = _PinnedAttack(frame, _build_record(settings, result))

    label = "Unpin" if _PINNED_KEY in st.session_state else "Pin to compare"
    st.button(label, key="pin", icon=":material/keep:", on_click=toggle_pin)


def render_pinned_attack() -> None:
    if pinned := st.session_state.get(_PINNED_KEY):
        ImageViewer("pinned").show_frame(pinned.frame)


def render_difference_summary(settings: AttackSettings, result: Result) -> None:
    if pinned := st.session_state.get(_PINNED_KEY):
        render_text(describe_differences(pinned.record, _build_record(settings, result)))


def render_difference_table(settings: AttackSettings, result: Result) -> None:
    pinned = st.session_state.get(_PINNED_KEY)
    if pinned and (rows := build_difference_table(pinned.record, _build_record(settings, result))):
        render_table(rows)
        render_csv_button(rows, "differences")
