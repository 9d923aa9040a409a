"""Constructing a network without advancing or rewinding torch's global random generator."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cw_core.engine.model.random_state import seed_rng


class _SeedLog(TorchFunctionMode):
    """Records the global generator's seed at each torch call in this thread."""

    def __init__(self) -> None:
        super().__init__()
        self.seeds: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seeds.add(torch.initial_seed())
        return func(*args, **(kwargs or {}))


def construct_with_private_rng[T](construct: Callable[[], T]) -> T:
    """Return `construct()`, with its random initialisation drawn from a private generator.

    A constructor that calls `torch.manual_seed`, as for a fixed permutation, must get the numbers
    of that seed. It runs a second time on the global generator, whose state is then restored.
    """
    caller_seed, caller_state = torch.initial_seed(), torch.get_rng_state()
    with seed_rng(frozenset({"torch"}), caller_seed), _SeedLog() as log:
        result = construct()
    fresh_state = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    has_reseeded = torch.get_rng_state().equal(fresh_state) and not caller_state.equal(fresh_state)
    if has_reseeded:
        torch.set_rng_state(caller_state)
    if has_reseeded or log.seeds - {caller_seed}:
        with seed_rng(frozenset({"reseeded torch"}), 0):
            result = construct()
    return result
