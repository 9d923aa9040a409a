"""Run a job once for all sessions that request it, for as long as it has a subscriber."""

import inspect
import logging
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from cw_core.engine.preemption import preemption_hook
from cw_core.engine.result import Progress
from pages.jobs.cache import RESULT_CACHE, clear_memoized_calls, key_contains_digest
from pages.jobs.memory import limit_arena_count, release_free_memory
from pages.jobs.scheduler import Priority, SchedulerSlot, select_thread_count, set_thread_count

IDLE_TIMEOUT_SECONDS = 1.0  # a job with no subscribers is paused, and cancelled after this
LEASED_IDLE_TIMEOUT_SECONDS = 10.0  # a background job is paused by every run of its page
IDLE_POLL_SECONDS = 0.02
MAX_WORKER_COUNT = 512  # all but one are blocked in the scheduler
MIN_JOB_COUNT_FOR_CLEANUP = 5  # concurrent jobs, after the last of which memory is released
CLEANUP_DELAY_SECONDS = 2.0

# A job releases the GIL in each of its thousands of torch operations. While a script is rendering,
# it gets the GIL back only after this interval, which is 5 ms by default.
sys.setswitchinterval(0.001)
limit_arena_count()

_lock = threading.Lock()
_jobs: dict[Hashable, SharedJob] = {}
_executor = ThreadPoolExecutor(MAX_WORKER_COUNT, "job")
_needs_cleanup = False


class JobCancelled(BaseException):
    """Unwinds a job's stack. As a BaseException, it passes any `except Exception` in the job."""


class SharedJob:
    """One execution of `function` on a worker thread.

    It can be preempted, paused or cancelled before each forward pass of a model. If `function`
    takes `on_step`, its latest report is in `progress`.
    """

    def __init__(self, key: Hashable, function: partial[Any], slot: SchedulerSlot) -> None:
        self.subscriber_count, self.has_started = 0, False
        self.progress: Progress | None = None
        self.is_cacheable = slot.priority is not Priority.PREVIEW  # they would evict the results
        self._key, self._function, self.slot = key, function, slot
        self._lease_deadlines: dict[Hashable, float] = {}  # by holder, as `time.monotonic()`
        self.future: Future[Any] = _executor.submit(self._run_job)

    def renew_lease(self, holder: Hashable, seconds: float) -> None:
        """Keep the job running for `seconds` without subscribers."""
        with _lock:
            self._lease_deadlines[holder] = time.monotonic() + seconds

    def count_lease_holders(self) -> int:
        now = time.monotonic()
        return sum(now < deadline for deadline in list(self._lease_deadlines.values()))

    def _run_job(self) -> Any:
        try:
            with suppress(JobCancelled):  # its traceback would keep the job's tensors alive
                return self._compute_output()
            raise JobCancelled
        except Exception:
            if not self.subscriber_count:  # no page will show the error
                logging.getLogger(__name__).exception("A background job failed.")
            raise
        finally:
            self.slot.release(has_ended=True)
            with _lock:
                if _jobs.get(self._key) is self:
                    del _jobs[self._key]
                if not _jobs and _needs_cleanup:
                    _schedule_cleanup()

    def _compute_output(self) -> Any:
        self._wait_until_scheduled()
        self.has_started = True
        # A job with the same key may have finished since the caller's cache lookup.
        if (output := RESULT_CACHE.get(self._key)) is None:
            function = self._function
            set_thread_count(select_thread_count(*function.args))
            if "on_step" in inspect.signature(function.func).parameters:
                function = partial(function, on_step=partial(setattr, self, "progress"))
            with preemption_hook(self._wait_until_scheduled):
                output = function()
            with _lock:
                if self.is_cacheable:
                    RESULT_CACHE.put(self._key, output)
        return output

    def _should_run(self) -> bool:
        return self.subscriber_count > 0 or self.count_lease_holders() > 0

    def _wait_until_scheduled(self) -> None:
        while True:
            self._wait_for_subscriber()
            if self.slot.acquire(IDLE_TIMEOUT_SECONDS) and self._should_run():
                return

    def _wait_for_subscriber(self) -> None:
        """Pause until the job has a subscriber or a lease. Raise JobCancelled on a timeout."""
        timeout = LEASED_IDLE_TIMEOUT_SECONDS if self._lease_deadlines else IDLE_TIMEOUT_SECONDS
        deadline = time.monotonic() + timeout
        while True:
            with _lock:
                if self._should_run():
                    return
                if time.monotonic() > deadline:
                    del _jobs[self._key]
                    raise JobCancelled
            self.slot.release()
            time.sleep(IDLE_POLL_SECONDS * get_poll_backoff_factor())


def _schedule_cleanup() -> None:
    """Stop the idle workers, each of which has torch's buffers, and then release the memory."""
    global _executor, _needs_cleanup
    _executor.shutdown(wait=False)
    _executor, _needs_cleanup = ThreadPoolExecutor(MAX_WORKER_COUNT, "job"), False
    timer = threading.Timer(CLEANUP_DELAY_SECONDS, release_free_memory)
    timer.daemon = True
    timer.start()


def discard_results(digests: Set[bytes]) -> None:
    """Delete all that was computed from images with `digests`, and cache no running job of them."""
    with _lock:
        for key, job in _jobs.items():
            if key_contains_digest(key, digests):
                job.is_cacheable = False
        RESULT_CACHE.evict_by_digest(digests)
    clear_memoized_calls()


def get_poll_backoff_factor() -> float:
    """Return the multiplier for polling intervals. Each poll takes the GIL from the running job."""
    subscriber_count = sum(job.subscriber_count for job in list(_jobs.values()))
    return max(1, subscriber_count / 2)


@contextmanager
def subscribe_to_job(
    key: Hashable, function: partial[Any], priority: Priority, is_heavy: bool = False
) -> Iterator[SharedJob]:
    """Subscribe to the job with `key`. If there is none, start one that calls `function`."""
    global _needs_cleanup
    with _lock:
        job = _jobs[key] = _jobs.get(key) or SharedJob(
            key, function, SchedulerSlot(priority, is_heavy)
        )
        job.subscriber_count += 1
        _needs_cleanup |= len(_jobs) >= MIN_JOB_COUNT_FOR_CLEANUP
    try:
        yield job
    finally:
        with _lock:
            job.subscriber_count -= 1
