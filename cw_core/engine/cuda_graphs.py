"""Capturing a function of tensors as a CUDA graph, and replaying it.

On a small network, kernel launches dominate the run time. A graph launches all the kernels at
once, provided that the function's shapes are fixed and it never synchronises with the host.

All graphs share one memory pool. That is safe because they run one at a time, and each one's
outputs are copied before the next runs. They are created and destroyed only under `gpu_lock`.
"""

import warnings
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from cw_core.engine.batches import map_tensors
from cw_core.engine.device import gpu_lock

DEVICE_TYPE = "cuda"
MAX_GRAPH_COUNT = 64
CALLS_BEFORE_CAPTURE = 2  # a capture costs about this many calls, and many shapes occur only once

_graphs: OrderedDict[tuple[Any, ...], _Graph] = OrderedDict()  # least recently used first


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return one stream per device, as captures share a pool's blocks only on the same stream."""
    return torch.cuda.Stream(device_index)


class _Graph:
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.inputs = map_tensors(torch.clone, arguments)
        self.graph = torch.cuda.CUDAGraph()
        self.stream = _get_capture_stream(torch.cuda.current_device())
        self.stream.wait_stream(torch.cuda.current_stream())
        # The outer context restores the stream even if a failed capture does not.
        with torch.cuda.stream(self.stream):
            function(*self.inputs)  # libraries initialise themselves on first use in a thread
            # A pool is freed with its last graph, so its handle must come from an existing graph.
            pools = (each.graph.pool() for each in _graphs.values() if each.stream is self.stream)
            # Destroying any graph frees its stream's cuBLAS workspace (pytorch/pytorch#193402).
            # As in Inductor, ours is allocated within the capture, and left to the pool after it.
            torch._C._cuda_clearCublasWorkspaces()
            try:
                with torch.cuda.graph(self.graph, next(pools, None), self.stream, "thread_local"):
                    self.outputs = function(*self.inputs)
            finally:
                torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.current_stream().wait_stream(self.stream)

    def replay(self, arguments: tuple[Any, ...]) -> Any:
        map_tensors(torch.Tensor.copy_, self.inputs, arguments)
        self.graph.replay()
        return map_tensors(torch.clone, self.outputs)


def retry_on_out_of_memory[**Arguments, Output](
    function: Callable[Arguments, Output],
) -> Callable[Arguments, Output]:
    """Decorate `function` to free every graph and retry once if the GPU runs out of memory."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        try:
            return function(*args, **kwargs)
        except torch.OutOfMemoryError:
            if not _graphs or torch.cuda.is_current_stream_capturing():
                raise
        with gpu_lock:  # outside `except`, whose traceback references the first attempt's tensors
            _graphs.clear()
            torch.cuda.empty_cache()
        return function(*args, **kwargs)

    return wrapper


class GraphCache:
    """One model's graphs, keyed by search model, function, tensor shapes and other arguments."""

    def __init__(self) -> None:
        self.call_counts = Counter[tuple[Any, ...]]()
        self.uncapturable_models: set[object] = set()

    @retry_on_out_of_memory
    def call_function[Output](
        self, function: Callable[..., Output], network: Any, arguments: tuple[Any, ...]
    ) -> Output:
        """Return `function(network, *arguments)`. The caller must hold `gpu_lock`."""
        signature = map_tensors(lambda tensor: (tensor.shape, tensor.dtype), arguments)
        key = weakref.ref(self), network.search_model, function, signature
        if key not in _graphs and network.search_model not in self.uncapturable_models:
            self.call_counts[key] += 1
            if self.call_counts[key] > CALLS_BEFORE_CAPTURE:
                del self.call_counts[key]
                self._capture_graph(key, lambda *values: function(network, *values), arguments)
        if key not in _graphs:
            return function(network, *arguments)
        _graphs.move_to_end(key)
        return _graphs[key].replay(arguments)  # type: ignore[no-any-return]

    def _capture_graph(
        self, key: tuple[Any, ...], function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> None:
        for recency, old_key in enumerate(reversed(list(_graphs)), 1):
            is_stale = old_key[0]() is None  # its model was modified or garbage-collected
            if recency >= MAX_GRAPH_COUNT or is_stale:
                del _graphs[old_key]
        try:
            _graphs[key] = _Graph(function, arguments)
        except RuntimeError as error:  # it synchronises with the host, or is out of memory
            self.uncapturable_models.add(key[1])
            _graphs.clear()  # an aborted capture may leave the shared pool unusable
            warnings.warn(f"This model runs without CUDA graphs: {error}", stacklevel=2)
