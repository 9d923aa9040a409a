"""Preemption points, at which a scheduler can pause or cancel any work that runs a model."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _ThreadState(threading.local):
    callback: Callable[[], object] | None = None
    lock_depth = 0


_state = _ThreadState()


@contextmanager
def preemption_hook(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` before each forward pass on this thread, unless the thread holds a lock.

    It may block. To cancel the work it raises a BaseException, since the engine treats an
    Exception during a forward pass as the model's.
    """
    previous, _state.callback = _state.callback, callback
    try:
        yield
    finally:
        _state.callback = previous


def offer_preemption() -> None:
    """Call this thread's hook, if it has one and holds no `NonPreemptibleLock`."""
    if _state.callback and not _state.lock_depth:
        _state.callback()


class NonPreemptibleLock:
    """A reentrant lock with a preemption point before it, and none while it is held.

    A thread that paused with the lock would block the one that runs in its place.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        offer_preemption()
        self._lock.acquire()
        _state.lock_depth += 1

    def __exit__(self, *_exception: object) -> None:
        _state.lock_depth -= 1
        self._lock.release()
