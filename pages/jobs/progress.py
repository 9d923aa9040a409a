"""Wait for jobs in a page script and show their progress. A widget change interrupts the wait."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import wait
from functools import partial
from itertools import count
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator
from streamlit.runtime.scriptrunner import get_script_run_ctx
from torch import Tensor

from cw_core import size_policy
from cw_core.engine.result import Progress
from cw_core.report.plotting.images import create_thumbnail, encode_data_uri, render_perturbation
from pages.jobs.cache import RESULT_CACHE, compute_cache_key
from pages.jobs.job import SharedJob, get_poll_backoff_factor, subscribe_to_job
from pages.jobs.scheduler import QUEUE_POLICIES, Priority, find_images

type ProgressHandler = Callable[[Progress], object]

PROGRESS_DELAY_SECONDS = 0.4  # before progress is first shown
PROGRESS_INTERVAL_SECONDS = 0.3
PARTIAL_RESULT_INTERVAL_SECONDS = 1.0
POLL_INTERVAL_SECONDS = 0.04
MAX_PAGE_LOAD_INTERVAL_SECONDS = 5.0
LEASE_SECONDS = 1.5  # a background job keeps running for this long after its last poll

_PAGE_LOAD_TIME_KEY = "page_load_time"
_STOPPED_HTML = '<p class="notice">You stopped this run before it had a result.</p>'
_bar_ids = count()


def _compute_job_key(job: partial[Any]) -> Hashable:
    return compute_cache_key((job.func, job.args, job.keywords))


def record_page_run(page_name: str) -> None:
    """Record whether this is the session's first run of the page, for `_get_update_interval`."""
    visited_pages = st.session_state.setdefault("visited_pages", set())
    st.session_state[_PAGE_LOAD_TIME_KEY] = None if page_name in visited_pages else time.monotonic()
    visited_pages.add(page_name)


def _get_update_interval(seconds: float) -> float:
    """Return `seconds`, or during a page's first run an interval that grows with the run.

    The browser mounts lazily loaded elements, the stylesheet included, only between updates. On a
    busy machine, frequent updates would keep them from appearing until the run ends.
    """
    if (load_time := st.session_state.get(_PAGE_LOAD_TIME_KEY)) is None:
        return seconds
    return max(seconds, min((time.monotonic() - load_time) / 2, MAX_PAGE_LOAD_INTERVAL_SECONDS))


def _raise_if_rerun_requested() -> None:
    """Access the session state, which is where Streamlit interrupts a superseded script."""
    st.session_state.get("any key")


class ProgressTracker:
    """Waits for jobs under one progress bar, which appears only if they are slow.

    Args:
        label: the text of the bar.
        job_count: the number of `wait_for_result` calls that the bar covers.
        on_progress: renders a job's progress, instead of the bar's own thumbnails.
        is_short: whether the job takes at most a few seconds, as one fast attack does. It then
            never waits for a heavy job to end, and on a small image it overtakes all others.
    """

    def __init__(
        self,
        label: str,
        job_count: int = 1,
        on_progress: ProgressHandler | None = None,
        is_short: bool = False,
    ) -> None:
        self._label, self._on_progress, self._is_short = label, on_progress, is_short
        self._start_time = time.monotonic()
        self._job_count, self._finished_count = job_count, 0
        self._placeholder = st.empty()
        self._bar: DeltaGenerator | None = None
        self._last_progress: Progress | None = None
        self._has_shown_success = False
        self._next_bar_time = time.monotonic() + PROGRESS_DELAY_SECONDS
        self._next_handler_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS / 2

    def wait_for_result[Output](
        self, job: partial[Output], on_poll: Callable[[], object] = lambda: None
    ) -> Output:
        """Return `job()`, from the result cache if it is there. Call `on_poll` while waiting."""
        if (output := RESULT_CACHE.get(key := _compute_job_key(job))) is None:
            with subscribe_to_job(key, job, *self._classify_job(job)) as shared_job:
                while not _poll_job(shared_job):
                    _raise_if_rerun_requested()
                    self._update_progress(shared_job)
                    on_poll()
            if shared_job.future.exception():
                self._placeholder.empty()
            output = shared_job.future.result()
        self._finished_count += 1
        if self._bar and self._finished_count == self._job_count:
            self._placeholder.empty()
        return output  # type: ignore[no-any-return]

    def _classify_job(self, job: partial[Any]) -> tuple[Priority, bool]:
        """Return the job's priority, and whether it is heavy."""
        images = find_images(*job.args)
        shape = () if images is None else images.shape
        if self._is_short:
            is_quick = size_policy.IS_ATTACK_QUICK.select(shape)
            return Priority.QUICK if is_quick else Priority.SHORT, False
        # The parts of one experiment share a quantum, or each would overtake other sessions' jobs.
        elapsed_seconds = time.monotonic() - self._start_time
        is_new = elapsed_seconds < QUEUE_POLICIES[Priority.INTERACTIVE].quantum_seconds
        is_heavy = size_policy.LIMIT_CONCURRENT_JOBS.select(shape)
        return Priority.INTERACTIVE if is_new else Priority.BATCH, is_heavy

    def _update_progress(self, shared_job: SharedJob) -> None:
        now, progress = time.monotonic(), shared_job.progress
        is_first_success = progress and progress.best is not None and not self._has_shown_success
        if (
            self._on_progress
            and progress
            and progress is not self._last_progress
            and (is_first_success or now > self._next_handler_time)
        ):
            self._last_progress, self._has_shown_success = progress, progress.best is not None
            interval = get_poll_backoff_factor() * PROGRESS_INTERVAL_SECONDS / 2
            self._next_handler_time = now + _get_update_interval(interval)
            self._on_progress(progress)
        if now > self._next_bar_time:
            interval = get_poll_backoff_factor() ** 0.5 * PROGRESS_INTERVAL_SECONDS
            self._next_bar_time = now + _get_update_interval(interval)
            self._render_bar(shared_job.has_started, progress)

    def _render_bar(self, has_started: bool, progress: Progress | None) -> None:
        if not self._bar:
            bar_id, container = next(_bar_ids), self._placeholder.container()
            self._bar = container.empty()
            # A stopped script cannot render, so this is sent now and hidden by the stylesheet.
            with container.container(horizontal=True, key=f"stopped-{bar_id}"):
                st.html(_STOPPED_HTML)
                st.button("Run again", key=f"rerun-{bar_id}", type="primary")
        text = self._label if has_started else "Waiting for other visitors’ attacks"
        thumbnails = ""
        if self._job_count > 1:
            text += f", part {self._finished_count + 1} of {self._job_count}"
        if progress:
            text += f": step {progress.step:,}"
            thumbnails = "" if self._on_progress else _format_thumbnails(progress)
        fraction = (self._finished_count + (progress.fraction if progress else 0)) / self._job_count
        bar = f'<progress value="{fraction:.3f}"></progress>'
        self._bar.html(f'<div class="job-progress">{thumbnails}<label>{text}{bar}</label></div>')


def _poll_job(shared_job: SharedJob) -> bool:
    """Wait for at most one polling interval, and return whether the job has finished."""
    timeout = POLL_INTERVAL_SECONDS * get_poll_backoff_factor()
    return not wait([shared_job.future], timeout).not_done


def _format_thumbnails(progress: Progress) -> str:
    """Return `<img>` tags for the current iterate and its perturbation."""
    image = progress.image.cpu()
    thumbnails = {
        "The image": create_thumbnail(image),
        "δ": render_perturbation(image - progress.original.cpu()),
    }
    return "".join(
        f'<img alt="{name} so far" src="{encode_data_uri(thumbnail)}">'
        for name, thumbnail in thumbnails.items()
    )


def run_job[Output](
    label: str, function: Callable[..., Output], *args: Any, **kwargs: Any
) -> Output:
    """Return `function(*args, **kwargs)`, cached for all sessions. `label` titles its progress."""
    return ProgressTracker(label).wait_for_result(partial(function, *args, **kwargs))


def run_preview_job[Output](function: Callable[..., Output], *args: Any, **kwargs: Any) -> Output:
    """Return `function(*args, **kwargs)` at preview priority, with no progress bar or caching."""
    job = partial(function, *args, **kwargs)
    with subscribe_to_job(("preview", _compute_job_key(job)), job, Priority.PREVIEW) as shared_job:
        while not _poll_job(shared_job):
            _raise_if_rerun_requested()
    return shared_job.future.result()  # type: ignore[no-any-return]


def poll_background_job[Output](
    job: partial[Output], should_run: bool, min_holders_for_promotion: float = math.inf
) -> Output | None:
    """Return the cached output of `job`, or None if there is none yet.

    Args:
        should_run: whether to start the job, or renew this session's lease on it. It pauses
            `LEASE_SECONDS` after the last such call.
        min_holders_for_promotion: if this many sessions hold a lease, the job gets a share of
            the CPU. Otherwise it runs only in idle time.
    """
    if (output := RESULT_CACHE.get(key := _compute_job_key(job))) is None and should_run:
        context = get_script_run_ctx()
        with subscribe_to_job(key, job, Priority.BACKGROUND) as shared_job:
            shared_job.renew_lease(context and context.session_id, LEASE_SECONDS)
            if shared_job.count_lease_holders() >= min_holders_for_promotion:
                shared_job.slot.set_priority(Priority.INTERACTIVE)
    return output  # type: ignore[no-any-return]


def render_incrementally[Output](
    jobs: Sequence[partial[Output]], render: Callable[[list[Output], str], object]
) -> None:
    """Run `jobs` in order, and render the partial outputs at intervals.

    Args:
        jobs: consecutive jobs with the same tensor arguments belong to one batch of images.
        render: receives the outputs so far and a suffix for its widget keys, which is empty in
            the final call. After the first batch it receives only complete batches, so that all
            of its series cover the same images.
    """
    tracker, placeholder = ProgressTracker("Attacking", len(jobs)), st.empty()
    batch_ids = [[id(value) for value in job.args if isinstance(value, Tensor)] for job in jobs]
    outputs: list[Output] = []
    next_render_time = time.monotonic() + PROGRESS_DELAY_SECONDS
    pending_count = 0  # of the leading outputs, if they are renderable and not yet rendered

    def render_pending_outputs() -> None:
        nonlocal pending_count, next_render_time
        if pending_count and time.monotonic() > next_render_time:
            with placeholder.container():
                render(outputs[:pending_count], f" {pending_count}")
            interval = _get_update_interval(PARTIAL_RESULT_INTERVAL_SECONDS)
            pending_count, next_render_time = 0, time.monotonic() + interval

    for job, batch_id, next_batch_id in zip(jobs, batch_ids, [*batch_ids[1:], None], strict=True):
        render_pending_outputs()
        outputs.append(tracker.wait_for_result(job, render_pending_outputs))
        if batch_id == batch_ids[0] or batch_id != next_batch_id:
            pending_count = len(outputs)
    with placeholder.container():
        render(outputs, "")
