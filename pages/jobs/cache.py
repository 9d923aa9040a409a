"""Caches that all sessions share.

Streamlit's own caches limit the entry count rather than the memory, and cannot show progress
from inside a cached function.
"""

import dataclasses
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Set
from functools import lru_cache
from typing import Any
from weakref import WeakSet

from torch import Tensor

from cw_core.engine.result import Result

MAX_CACHE_BYTES = 300 * 2**20
MAX_ENTRY_COUNT = 500
TENSOR_OVERHEAD_BYTES = 1000
MAX_MEMOIZED_CALL_COUNT = 16

_memoized_functions: WeakSet[Any] = WeakSet()


def compute_digest(tensor: Tensor) -> bytes:
    """Return a hash of the values of `tensor`, which ignores its shape."""
    return hashlib.sha256(tensor.contiguous().numpy().tobytes()).digest()


def compute_cache_key(value: object) -> Hashable:
    """Return a hashable key for `value`.

    Tensors are hashed by content, so only a session that has an uploaded image can retrieve the
    results for it.
    """
    if isinstance(value, Tensor):
        return value.shape, value.dtype, compute_digest(value)
    if isinstance(value, Result):
        settings = value.targets, value.kappa, value.norm, value.solver
        return compute_cache_key((value.original, value.adversarial, *settings))
    if isinstance(value, dict):
        return compute_cache_key(tuple(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(compute_cache_key, value))
    return value


def key_contains_digest(key: Hashable, digests: Set[bytes]) -> bool:
    """Return whether `key` was computed from a tensor with one of `digests`."""
    if isinstance(key, tuple):
        return any(key_contains_digest(item, digests) for item in key)
    return isinstance(key, bytes) and key in digests


def value_contains_digest(value: object, digests: Set[bytes]) -> bool:
    """Return whether `value` holds a tensor with one of `digests`, at any depth."""
    return any(compute_digest(tensor) in digests for tensor in _iter_tensors(value))


def _iter_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_tensors(item)
    elif isinstance(value, dict) or dataclasses.is_dataclass(value):
        yield from _iter_tensors(list((value if isinstance(value, dict) else vars(value)).values()))


def _estimate_byte_count(value: object) -> int:
    """Return the length of bytes, or the memory of the tensors in `value`, each storage once."""
    if isinstance(value, bytes):
        return len(value)
    storages = [tensor.untyped_storage() for tensor in _iter_tensors(value)]
    bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(bytes_by_address.values()) + TENSOR_OVERHEAD_BYTES * (1 + len(storages))


class ResultCache:
    """A thread-safe LRU cache of at most `max_bytes` and `MAX_ENTRY_COUNT` entries."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self.max_bytes, self.byte_count = max_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """Return the value for `key`, or None on a cache miss."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: object) -> None:
        byte_count = _estimate_byte_count(value)
        with self._lock:
            self.byte_count += byte_count - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, byte_count
            while self.byte_count > self.max_bytes or len(self._entries) > MAX_ENTRY_COUNT:
                self.byte_count -= self._entries.popitem(last=False)[1][1]

    def evict_by_digest(self, digests: Set[bytes]) -> None:
        """Delete each entry whose key was computed from a tensor with one of `digests`."""
        with self._lock:
            for key in [key for key in self._entries if key_contains_digest(key, digests)]:
                self.byte_count -= self._entries.pop(key)[1]


RESULT_CACHE = ResultCache()


def memoize_with_lock[Output](function: Callable[..., Output]) -> Callable[..., Output]:
    """Memoize a fast function that many sessions call at the same time.

    Tensors, results and frames are compared by identity, not by content.
    """
    cached_function, lock = lru_cache(MAX_MEMOIZED_CALL_COUNT)(function), threading.Lock()
    _memoized_functions.add(cached_function)

    def call_memoized(*args: Any) -> Output:
        with lock:  # without it, concurrent callers would all miss the cache
            return cached_function(*args)

    return call_memoized


def clear_memoized_calls() -> None:
    """Empty the cache of every function from `memoize_with_lock`."""
    for cached_function in list(_memoized_functions):
        cached_function.cache_clear()
