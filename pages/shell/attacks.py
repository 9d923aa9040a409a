"""Run the attack that the sidebar's settings describe."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import streamlit as st

from cw_core import attack
from cw_core.engine.result import Result
from cw_core.report.export import BatchPosition
from pages.controls import AttackSettings
from pages.jobs.cache import compute_cache_key
from pages.jobs.progress import ProgressHandler, ProgressTracker

_SELECTED_RESULT_KEY = "selected_result"


class _SelectedResult(NamedTuple):
    settings_key: Hashable
    result: Result
    batch: BatchPosition


def _compute_settings_key(settings: AttackSettings) -> Hashable:
    return compute_cache_key((settings.model, settings.image, settings.attack_kwargs))


def _get_selected_result(settings: AttackSettings) -> _SelectedResult | None:
    selected: _SelectedResult | None = st.session_state.get(_SELECTED_RESULT_KEY)
    is_match = selected and selected.settings_key == _compute_settings_key(settings)
    return selected if is_match else None


def run_attack(settings: AttackSettings, on_progress: ProgressHandler | None = None) -> Result:
    """Return the result for `settings`: the one selected from a batch, or else a single attack."""
    if selected := _get_selected_result(settings):
        return selected.result
    job = partial(attack, settings.model, settings.image, **settings.attack_kwargs)
    is_short = settings.solver == "fast"
    tracker = ProgressTracker("Attacking", on_progress=on_progress, is_short=is_short)
    return tracker.wait_for_result(job)


def store_selected_result(settings: AttackSettings, result: Result, batch: BatchPosition) -> None:
    """Make `run_attack(settings)` return `result`, one row of a batch, in this session.

    Attacking that image alone would round differently and give a slightly different result.
    """
    selected = _SelectedResult(_compute_settings_key(settings), result, batch)
    st.session_state[_SELECTED_RESULT_KEY] = selected


def get_source_batch(settings: AttackSettings) -> BatchPosition | None:
    """Return the batch from which the result for `settings` was selected, if there is one."""
    selected = _get_selected_result(settings)
    return selected.batch if selected else None
