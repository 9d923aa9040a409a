"""Return freed memory to the operating system, which glibc's allocator seldom does by itself."""

import ctypes
import gc
import platform

_M_ARENA_MAX = -8  # from malloc.h
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def limit_arena_count() -> None:
    """Make new threads share the existing arenas, each of which retains up to 64 MB when free."""
    if _glibc:
        _glibc.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Collect the reference cycles that interrupted scripts leave, and trim the heap."""
    gc.collect()
    if _glibc:
        _glibc.malloc_trim(0)
