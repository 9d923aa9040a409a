"""Seeding a stochastic model without disturbing the random numbers of the rest of the process.

torch's random operations are redirected to private generators, in the calling thread only. NumPy's
and Python's global generators cannot be redirected, so they are seeded and then restored, but only
for a model that draws from them.
"""

import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from cw_core.engine.preemption import NonPreemptibleLock

type Classifier = Callable[[Tensor], Tensor]  # N×C×H×W in, N×classes out

# Guards the state that threads share: the global generators, and the caller's model.
shared_state_lock = NonPreemptibleLock()
ATTRIBUTION_PASS_COUNT = 32  # to tell the model's draws from those of another thread


class _GlobalGenerator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _get_numpy_state() -> tuple[Any, ...]:
    algorithm, keys, *rest = np.random.get_state()
    return algorithm, np.asarray(keys).tolist(), *rest


# States are in a form that `==` can compare.
_GLOBAL_GENERATORS = {
    "numpy": _GlobalGenerator(_get_numpy_state, np.random.set_state, np.random.seed),
    "python": _GlobalGenerator(random.getstate, random.setstate, random.seed),
    "reseeded torch": _GlobalGenerator(
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        torch.default_generator.manual_seed,
    ),
}
# "torch", and keys of `_GLOBAL_GENERATORS`. A model that calls torch.manual_seed, as for a secret
# permutation, must see the global generator: its source is "reseeded torch".
type RNGSources = frozenset[str]


def _is_freshly_seeded() -> bool:
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    return torch.equal(fresh.get_state(), torch.get_rng_state())


class _PrivateGeneratorMode(TorchDispatchMode):
    """Passes a generator with `seed` to each random operation that is not given one."""

    supports_higher_order_operators = True

    def __init__(self, seed: int, on_draw: Callable[[], object] = lambda: None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seed, self.on_draw = seed, on_draw
        self.generators: dict[torch.device, torch.Generator] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports TorchDynamo, which takes seconds

    def has_drawn(self) -> bool:
        return any(
            not torch.equal(generator.get_state(), self._create_generator(device).get_state())
            for device, generator in self.generators.items()
        )

    def _create_generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self.seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if not is_random or any(isinstance(v, torch.Generator) for v in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        tensor_devices = (value.device for value in args if isinstance(value, Tensor))
        device = torch.empty(0, device=kwargs.get("device") or next(tensor_devices, "cpu")).device
        if device.type == "meta":  # as while transformers builds a model; it draws no numbers
            return func(*args, **kwargs)
        if device not in self.generators:
            self.generators[device] = self._create_generator(device)
        generator = self.generators[device]
        self.on_draw()
        try:
            return func.overloadpacket(*args, **kwargs | {"generator": generator})
        except RuntimeError:  # no overload takes a generator, as for CUDA's fused dropout
            if device.type == "cpu":
                return func(*args, **kwargs)
        backend = torch.get_device_module(device)
        caller_state = backend.get_rng_state(device)
        backend.set_rng_state(generator.get_state(), device)
        try:
            return func(*args, **kwargs)
        finally:
            generator.set_state(backend.get_rng_state(device))
            backend.set_rng_state(caller_state, device)


def _get_states(names: Iterable[str]) -> dict[str, Any]:
    return {name: _GLOBAL_GENERATORS[name].get_state() for name in names}


@contextmanager
def seed_rng(sources: RNGSources, seed: int) -> Iterator[None]:
    """Make the draws from `sources` depend only on `seed`, and preserve the caller's state."""
    with shared_state_lock:
        saved_states = _get_states(sources - {"torch"})
        use_private = sources and "reseeded torch" not in sources
        try:
            for name in saved_states:
                _GLOBAL_GENERATORS[name].seed(seed)
            with _PrivateGeneratorMode(seed) if use_private else nullcontext():
                yield
        finally:
            for name, state in saved_states.items():
                _GLOBAL_GENERATORS[name].set_state(state)


def detect_rng_sources(run_forward: Callable[[], Tensor]) -> tuple[Tensor, RNGSources]:
    """Call `run_forward`, and return its output and the generators that it draws from."""
    freshness: list[bool] = []  # of torch's global generator, at each draw

    def run_privately() -> tuple[Tensor, bool]:
        freshness.clear()
        with _PrivateGeneratorMode(0, lambda: freshness.append(_is_freshly_seeded())) as mode:
            output = run_forward()
        return output, mode.has_drawn()

    def is_drawn_by_model(names: set[str], first_output: Tensor) -> bool:
        for _ in range(ATTRIBUTION_PASS_COUNT):
            states = _get_states(names)
            if not run_privately()[0].allclose(first_output, 0, 0, equal_nan=True):
                return True
            if states == _get_states(names):
                break
        return False

    with shared_state_lock:
        saved_states, was_fresh = _get_states(_GLOBAL_GENERATORS), _is_freshly_seeded()
        output, has_drawn = run_privately()
        sources, restored_names = {"torch"} if has_drawn else set(), set[str]()
        if has_drawn and any(freshness):
            restored_names.add("reseeded torch")
            if was_fresh:  # advance it, to see whether the model or the caller seeded it
                torch.rand(())
                run_privately()
            sources |= {"reseeded torch"} if any(freshness) else set()
        states = _get_states(["numpy", "python"])
        advanced = {name for name in states if states[name] != saved_states[name]}
        if advanced and (threading.active_count() == 1 or is_drawn_by_model(advanced, output)):
            sources |= advanced
        for name in restored_names | (sources & advanced):
            _GLOBAL_GENERATORS[name].set_state(saved_states[name])
    if sources:
        with seed_rng(frozenset(sources), 0):
            output = run_forward()
    return output, frozenset(sources)


class SeededSampler:
    """Samples a model that draws from `sources`, in a sequence that depends only on `seed`."""

    def __init__(self, sources: RNGSources, seed: int) -> None:
        self.sources, self._seeds = sources, random.Random(seed)

    def with_seed(self, seed: int) -> SeededSampler:
        return SeededSampler(self.sources, seed)

    def sample_logits(self, classifier: Classifier, images: Tensor, sample_count: int) -> Tensor:
        """Return `sample_count`×N×classes logits for N×C×H×W `images`.

        Each sample is a separate forward pass, since some models sample once per batch. It has
        its own seed, so that the thread can be preempted between samples.
        """
        seeds = [self._seeds.getrandbits(32) for _ in range(sample_count)]
        return torch.stack([run_seeded(self.sources, classifier, images, seed) for seed in seeds])


def run_seeded(
    sources: RNGSources, classifier: Classifier, images: Tensor, seed: int = 0
) -> Tensor:
    """Return the logits of `images`, with the same random numbers on every call."""
    with seed_rng(sources, seed):
        return classifier(images)
