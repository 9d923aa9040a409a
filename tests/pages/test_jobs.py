"""The result cache, shared jobs and the scheduler, with jobs that only log their steps."""

import itertools
import math
import threading
import time
import weakref
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from cw_core import attack
from cw_core.engine.preemption import offer_preemption
from pages.jobs import disk_cache, scheduler
from pages.jobs.cache import ResultCache, compute_cache_key, compute_digest
from pages.jobs.job import JobCancelled, discard_results, subscribe_to_job
from pages.jobs.scheduler import Priority

TIMEOUT_SECONDS = 20


def test_cache_evicts_least_recently_used_entries():
    cache = ResultCache(max_bytes=10**6)
    for key in range(50):
        cache.put(key, [torch.zeros(50_000)])
        cache.get(0)
    assert [key for key in range(50) if cache.get(key)] == [0, 47, 48, 49]


def test_images_that_differ_in_one_value_have_different_keys():
    image = torch.zeros(1, 3, 299, 299)
    other = image.clone()
    other[0, 1, 200, 17] = 1 / 255
    assert compute_cache_key(image) == compute_cache_key(image.clone()) != compute_cache_key(other)


def run_logged_steps(step_log, name, step_count):
    for _ in range(step_count):
        step_log.append(name)
        deadline = time.thread_time() + 0.001  # a quantum is measured in CPU time
        while time.thread_time() < deadline:
            pass
        time.sleep(0.004)
        offer_preemption()
    return name


def subscribe_to_logging_job(
    step_log, name, step_count, priority=Priority.INTERACTIVE, is_heavy=False
):
    function = partial(run_logged_steps, step_log, name, step_count)
    return subscribe_to_job((id(step_log), name), function, priority, is_heavy)


@pytest.fixture
def step_log(monkeypatch):
    monkeypatch.setattr("pages.jobs.job.RESULT_CACHE", ResultCache())
    return []


def test_subscribers_share_one_job_that_outlives_the_first_subscription(step_log):
    with ExitStack() as subscriptions:
        with subscribe_to_logging_job(step_log, "shared", 40):
            jobs = [
                subscriptions.enter_context(subscribe_to_logging_job(step_log, "shared", 40))
                for _ in range(29)
            ]
        assert {job.future.result(TIMEOUT_SECONDS) for job in jobs} == {"shared"}
    assert len(step_log) == 40


def test_job_without_subscribers_pauses_then_resumes_or_is_cancelled(step_log, monkeypatch):
    with subscribe_to_logging_job(step_log, "slow", 10**6) as job:
        while not step_log:
            time.sleep(0.01)
    step_count = len(step_log)
    time.sleep(0.1)
    assert len(step_log) <= step_count + 1
    with subscribe_to_logging_job(step_log, "slow", 10**6) as resumed_job:
        assert resumed_job is job
        monkeypatch.setattr("pages.jobs.job.IDLE_TIMEOUT_SECONDS", 0.05)
        while len(step_log) < step_count + 3:
            time.sleep(0.01)
    assert isinstance(job.future.exception(TIMEOUT_SECONDS), JobCancelled)
    with subscribe_to_logging_job(step_log, "slow", 1) as new_job:
        assert new_job.future.result(TIMEOUT_SECONDS) == "slow"


def test_job_that_finishes_after_its_image_was_removed_is_not_cached(monkeypatch):
    monkeypatch.setattr("pages.jobs.job.RESULT_CACHE", cache := ResultCache())
    image, finish_event = torch.ones(1, 1, 4, 4), threading.Event()
    function = partial(finish_event.wait, TIMEOUT_SECONDS)
    with subscribe_to_job(compute_cache_key([image]), function, Priority.INTERACTIVE) as job:
        discard_results({compute_digest(image)})
        finish_event.set()
        assert job.future.result(TIMEOUT_SECONDS)
    assert cache.byte_count == 0


def test_failed_job_propagates_its_exception_and_releases_its_slot(step_log):
    with subscribe_to_job("fails", partial(divmod, 1, 0), Priority.INTERACTIVE) as job:
        assert isinstance(job.future.exception(TIMEOUT_SECONDS), ZeroDivisionError)
    with subscribe_to_logging_job(step_log, "next", 1) as job:
        assert job.future.result(TIMEOUT_SECONDS) == "next"


def test_interactive_and_preview_jobs_do_not_starve_a_long_job(step_log, monkeypatch):
    policy = scheduler.QUEUE_POLICIES[Priority.INTERACTIVE]._replace(quantum_seconds=0.01)
    monkeypatch.setitem(scheduler.QUEUE_POLICIES, Priority.INTERACTIVE, policy)
    stop_event = threading.Event()

    def submit_jobs(priority, session_index):
        for job_index in itertools.count():
            name = priority, session_index, job_index
            with subscribe_to_logging_job(step_log, name, 3, priority) as job:
                job.future.result(TIMEOUT_SECONDS)
            if stop_event.is_set():
                return

    priorities = [Priority.INTERACTIVE] * 4 + [Priority.PREVIEW] * 10
    threads = [
        threading.Thread(target=submit_jobs, args=(priority, index))
        for index, priority in enumerate(priorities)
    ]
    for thread in threads:
        thread.start()
    try:
        with subscribe_to_logging_job(step_log, "long", 100) as job:
            job.future.result(3 * TIMEOUT_SECONDS)
        steps = [name if name == "long" else name[0] for name in step_log]
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()
    assert steps.count(Priority.INTERACTIVE) > steps.count(Priority.PREVIEW) > len(steps) / 20
    assert steps.count("long") > len(steps) / 6


def test_background_job_runs_without_subscribers_until_its_lease_expires(step_log, monkeypatch):
    monkeypatch.setattr("pages.jobs.job.LEASED_IDLE_TIMEOUT_SECONDS", 0)
    with subscribe_to_logging_job(step_log, "background", 10**6, Priority.BACKGROUND) as job:
        job.renew_lease("session", math.inf)
    while len(step_log) < 20:
        assert not job.future.done()
        time.sleep(0.01)
    job.renew_lease("session", 0)
    assert isinstance(job.future.exception(TIMEOUT_SECONDS), JobCancelled)


def test_attack_with_no_callback_yields_and_frees_its_tensors_when_cancelled(
    step_log, mnist, digits
):
    tensor_references = []

    def run_endless_attack():
        tensor_references.append(weakref.ref(image := digits[:1].clone()))
        attack(mnist, image, 3, steps=10**9)

    with subscribe_to_job("endless", partial(run_endless_attack), Priority.BATCH) as endless_job:
        while not tensor_references:
            time.sleep(0.01)
        with subscribe_to_logging_job(step_log, "click", 3, Priority.QUICK) as job:
            assert job.future.result(TIMEOUT_SECONDS) == "click"
        assert not endless_job.future.done()
    assert isinstance(endless_job.future.exception(TIMEOUT_SECONDS), JobCancelled)
    assert tensor_references[0]() is None


def test_heavy_job_waits_for_another_to_end_and_delays_no_light_job(step_log, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_HEAVY_JOB_COUNT", 1)
    with ExitStack() as subscriptions:
        with subscribe_to_logging_job(step_log, "first", 10**6, Priority.BATCH, is_heavy=True):
            while not step_log:
                time.sleep(0.01)
            second_job = subscriptions.enter_context(
                subscribe_to_logging_job(step_log, "second", 1, is_heavy=True)
            )
            with subscribe_to_logging_job(step_log, "light", 20) as job:
                job.future.result(TIMEOUT_SECONDS)
            assert "second" not in step_log
        assert second_job.future.result(TIMEOUT_SECONDS) == "second"


def test_disk_cache_is_bounded_and_ignores_corrupt_and_foreign_files(tmp_path, monkeypatch):
    monkeypatch.setenv("CW_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_DISK_BYTES", 2500)
    (foreign_file := tmp_path / "notes.txt").write_bytes(bytes(5000))
    for key in range(4):
        disk_cache.write_cached_bytes(key, bytes([key]) * 1000)
        time.sleep(0.02)  # the resolution of a file's modification time
    values = [disk_cache.read_cached_bytes(key) for key in range(4)]
    assert values == [None, None, b"\2" * 1000, b"\3" * 1000]
    for file in set(tmp_path.iterdir()) - {foreign_file}:
        file.write_bytes(file.read_bytes()[:-1])
    assert disk_cache.read_cached_bytes(3) is None
    monkeypatch.setenv("CW_CACHE", str(foreign_file))  # not a directory
    disk_cache.write_cached_bytes(0, b"value")
    assert disk_cache.read_cached_bytes(0) is None and foreign_file.stat().st_size == 5000
