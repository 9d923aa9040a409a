"""Share the CPU among sessions, by weighted fair queuing over a multilevel feedback queue.

Concurrent attacks would only contend for the GIL, so one job runs at a time. Each priority has a
queue and a weight, and a job that uses up its quantum moves to the back of a lower queue. A short
job therefore overtakes long ones, and no queue but the last starves.

Page scripts use one torch thread: rendering takes many tiny operations, and in each of them a
second thread would wait behind the browser. Only a job that is large enough uses all threads.
"""

import math
import threading
import time
from collections import deque
from enum import Enum, auto
from typing import NamedTuple

import torch

from cw_core import size_policy

MAX_THREAD_COUNT = torch.get_num_threads()
MAX_HEAVY_JOB_COUNT = 4  # that have started and not ended. Each can hold a few hundred MB.


class Priority(Enum):
    QUICK = auto()  # one fast attack on a small image
    SHORT = auto()  # the rest of that, or one on a large image
    INTERACTIVE = auto()  # the start of any other job
    BATCH = auto()  # the rest of a job
    PREVIEW = auto()  # frames computed during a drag
    BACKGROUND = auto()  # optional work, which runs only when the other queues are empty


class QueuePolicy(NamedTuple):
    weight: float
    quantum_seconds: float  # a job stays at the head of the queue for this much CPU time
    next_priority: Priority  # after that


QUEUE_POLICIES = {
    Priority.QUICK: QueuePolicy(32, 0.6, Priority.SHORT),
    Priority.SHORT: QueuePolicy(8, 2.0, Priority.BATCH),
    Priority.INTERACTIVE: QueuePolicy(4, 1.0, Priority.BATCH),
    Priority.BATCH: QueuePolicy(2, 0.4, Priority.BATCH),
    Priority.PREVIEW: QueuePolicy(1, 0.4, Priority.BATCH),
    Priority.BACKGROUND: QueuePolicy(math.inf, math.inf, Priority.BACKGROUND),
}

_lock = threading.Lock()
_queues: dict[Priority, deque[SchedulerSlot]] = {priority: deque() for priority in Priority}
_virtual_times = dict.fromkeys(Priority, 0.0)  # seconds used, divided by the priority's weight
_running_slots: list[SchedulerSlot] = []  # at most one
_started_heavy_slots: set[SchedulerSlot] = set()


class SchedulerSlot:
    """One job's entry in the scheduler. If `is_heavy`, it counts towards `MAX_HEAVY_JOB_COUNT`."""

    def __init__(self, priority: Priority, is_heavy: bool = False) -> None:
        self.priority, self._is_heavy, self._dispatched = priority, is_heavy, threading.Event()
        self._used_seconds = self._dispatch_time = self._resume_thread_time = 0.0

    def acquire(self, timeout_seconds: float) -> bool:
        """Yield the CPU to any job that is due first, and wait to be dispatched.

        Return False on a timeout, in which case the slot stays in its queue. Only the job's own
        thread may call this and `release`.
        """
        with _lock:
            if self in _running_slots:
                self._end_time_slice()
                policy = QUEUE_POLICIES[self.priority]
                if self._used_seconds < policy.quantum_seconds:
                    _queues[self.priority].appendleft(self)
                else:
                    self.priority, self._used_seconds = policy.next_priority, 0.0
            if self not in _queues[self.priority]:
                _queues[self.priority].append(self)
            _dispatch_next_slot()
        is_dispatched = self._dispatched.wait(timeout_seconds)
        self._resume_thread_time = time.thread_time()
        return is_dispatched

    def release(self, has_ended: bool = False) -> None:
        """Give up the CPU, or leave the queue. Pass `has_ended` in the last call."""
        with _lock:
            if self in _running_slots:
                self._end_time_slice()
            if self in _queues[self.priority]:
                _queues[self.priority].remove(self)
            if has_ended:
                _started_heavy_slots.discard(self)
            _dispatch_next_slot()

    def set_priority(self, priority: Priority) -> None:
        with _lock:
            if priority is not self.priority and self in _queues[self.priority]:
                _queues[self.priority].remove(self)
                _queues[priority].append(self)
            self.priority = priority

    def _is_admissible(self) -> bool:
        has_capacity = len(_started_heavy_slots) < MAX_HEAVY_JOB_COUNT
        return not self._is_heavy or has_capacity or self in _started_heavy_slots

    def _end_time_slice(self) -> None:
        seconds = time.monotonic() - self._dispatch_time
        # Waiting for the GIL or for other programs must not make a short job look like a long one.
        self._used_seconds += time.thread_time() - self._resume_thread_time
        _virtual_times[self.priority] += seconds / QUEUE_POLICIES[self.priority].weight
        _running_slots.clear()
        self._dispatched.clear()


def _dispatch_next_slot() -> None:
    """If no job is running, start the first admissible one of the queue that is furthest behind."""
    heads = {
        priority: slot
        for priority, queue in _queues.items()
        if (slot := next(filter(SchedulerSlot._is_admissible, queue), None))
    }
    if _running_slots or not heads:
        return
    next_priority = min(
        heads, key=lambda priority: (priority is Priority.BACKGROUND, _virtual_times[priority])
    )
    for priority in Priority:  # an empty queue accumulates no credit
        _virtual_times[priority] = max(_virtual_times[priority], _virtual_times[next_priority])
    _queues[next_priority].remove(slot := heads[next_priority])
    if slot._is_heavy:
        _started_heavy_slots.add(slot)
    slot._dispatch_time = time.monotonic()
    _running_slots.append(slot)
    slot._dispatched.set()


def find_images(*args: object) -> torch.Tensor | None:
    """Return the images among a job's arguments: the first tensor, or a result's originals."""
    values = (getattr(value, "original", value) for value in args)
    return next((value for value in values if isinstance(value, torch.Tensor)), None)


def select_thread_count(*args: object) -> int:
    """Return the torch thread count for a job, from the shape of its images."""
    images = find_images(*args)
    use_single_thread = (
        images is not None
        and len(images) == 1
        and size_policy.USE_SINGLE_THREAD.select(images.shape)
    )
    return 1 if use_single_thread else MAX_THREAD_COUNT


def set_thread_count(thread_count: int) -> None:
    """Set torch's thread count for the calling thread."""
    if torch.get_num_threads() != thread_count:  # setting it clears a kernel cache
        torch.set_num_threads(thread_count)
