"""Find the layers of any model, and record their activations for one image at a time."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from cw_core.engine.device import lock_device
from cw_core.engine.gradients.diagnostics import create_probe_image
from cw_core.engine.model.random_state import run_seeded
from cw_core.engine.model.wrapper import ModelWrapper, get_op_name
from cw_core.models.architectures import Normalise
from cw_core.models.exported import is_exported

MIN_LAYER_COUNT = 8  # with fewer layers, modules are always replaced by their submodules
MAX_LAYER_COUNT = 24  # bounds the memory, and keeps the chart legible
_OPERATION_KINDS = {
    "convolution": "convolution",
    "_convolution": "convolution",
    "addmm": "linear map",
    "mm": "linear map",
}


class Layer(NamedTuple):
    """One call of a module, or one tensor operation, in the forward pass."""

    kind: str  # the module's class name, or a value of `_OPERATION_KINDS`
    path: str  # as in `named_modules`; empty for an operation
    call_index: int  # distinguishes the calls of a module that runs several times


LOGITS_LAYER = Layer("logits", "", 0)


@dataclass
class _Call:
    """A node of the call tree."""

    layer: Layer
    checksum: tuple[float, ...] | None = None  # of the output; None if it has no activation
    children: list[_Call] = field(default_factory=list)


class _PassLog:
    """The call tree of one forward pass, and the activations of `recorded_layers`.

    If `recorded_layers` is None, each call gets a checksum, and no activation is kept.
    """

    def __init__(self, recorded_layers: list[Layer] | None) -> None:
        self.recorded_layers = recorded_layers
        self.activations: dict[Layer, Tensor] = {}
        self.stack = [_Call(LOGITS_LAYER)]
        self._call_counts: Counter[tuple[str, str]] = Counter()

    def begin_call(self, kind: str, path: str) -> None:
        self.stack.append(_Call(Layer(kind, path, self._call_counts[kind, path])))
        self._call_counts[kind, path] += 1

    def end_call(self, output: object) -> None:
        call = self.stack.pop()
        if (activation := _find_activation(output)) is None:  # also if the call raised
            return
        self.stack[-1].children.append(call)
        if self.recorded_layers is None:
            call.checksum = _compute_checksum(activation)
        elif call.layer in self.recorded_layers:
            self.activations[call.layer] = _copy_activation(activation)


def _find_activation(output: object) -> Tensor | None:
    """Return the first real-valued tensor in `output`, which may be a nested container."""
    if isinstance(output, Tensor):
        is_real = output.is_floating_point() or output.is_quantized
        return output if is_real and output.ndim and output.numel() else None
    items = list(output.values()) if isinstance(output, Mapping) else output
    activations = map(_find_activation, items if isinstance(items, list | tuple) else ())
    return next((activation for activation in activations if activation is not None), None)


def _copy_activation(activation: Tensor) -> Tensor:
    """Return a finite float32 copy on the CPU, which a later in-place operation cannot change."""
    values = activation.dequantize() if activation.is_quantized else activation.detach()
    return values.to("cpu", torch.float32).nan_to_num(0, 0, 0)


def _compute_checksum(activation: Tensor) -> tuple[float, ...]:
    """Return a value that is equal for a tensor and for its reshaped or permuted views."""
    bits = _copy_activation(activation).view(torch.int32)
    return bits.numel(), int(bits.sum())


def _iter_hookable_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that run eagerly. TorchScript, exported and compiled ones take no hooks."""
    is_compiled = hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None)
    if isinstance(module, torch.jit.ScriptModule) or is_exported(module) or is_compiled:
        return
    yield path, module
    for name, child in module.named_children():
        yield from _iter_hookable_modules(child, f"{path}.{name}" if path else name)


@contextmanager
def _log_module_calls(model: nn.Module, log: _PassLog) -> Iterator[None]:
    """Hook the modules of `model`. The hooks do nothing in the passes of other threads."""
    thread_id = threading.get_ident()

    def begin_call(path: str, module: nn.Module, _inputs: object) -> None:
        if threading.get_ident() == thread_id:
            log.begin_call(type(module).__name__, path)

    def end_call(module: nn.Module, _inputs: object, output: object) -> None:
        if threading.get_ident() == thread_id:
            log.end_call(None if isinstance(module, Normalise) else output)

    paths = {module: path for path, module in _iter_hookable_modules(model)}
    with ExitStack() as stack:
        for module, path in paths.items():
            stack.enter_context(module.register_forward_pre_hook(partial(begin_call, path)))
            stack.enter_context(module.register_forward_hook(end_call, always_call=True))
        yield


class _OperationLogMode(TorchDispatchMode):
    """Logs the convolutions and linear maps of this thread, where there are no modules to hook."""

    supports_higher_order_operators = True

    def __init__(self, log: _PassLog) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.log = log

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports TorchDynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if kind := _OPERATION_KINDS.get(get_op_name(func)):
            self.log.begin_call(kind, "")
            self.log.end_call(output)
        return output


class _InstrumentedModel(nn.Module):
    """Runs each forward pass of `model` inside a new context from `create_context`."""

    def __init__(
        self, model: nn.Module, create_context: Callable[[], AbstractContextManager[object]]
    ) -> None:
        super().__init__()
        self.model, self.create_context = model, create_context
        self.training = model.training

    def forward(self, images: Tensor) -> Any:
        with self.create_context():
            return self.model(images)


class ActivationRecorder:
    """Records the activations of `model` for images of `image_shape` (C×H×W).

    Hooks exist only during a forward pass, while `ModelWrapper` holds the lock that all copies of
    the model need. A stochastic model draws the same random numbers in every pass.

    Attributes:
        layers: at most `MAX_LAYER_COUNT` layers in the order of execution, and `LOGITS_LAYER`.
        uses_hooks: false if no hidden layer is a module that takes hooks. The layers are then the
            model's convolutions and linear maps.
    """

    def __init__(self, model: nn.Module, image_shape: tuple[int, ...]) -> None:
        self._model = getattr(model, "_orig_mod", model)
        self._recorded_layers: list[Layer] | None = []
        self.uses_hooks = True
        probe_image = create_probe_image(image_shape)  # so that all images get the same layers
        instrumented_model = _InstrumentedModel(self._model, self._begin_pass)
        self._wrapper = ModelWrapper(instrumented_model, probe_image, torch.float32)
        self._recorded_layers = None
        if not (layers := self._find_hidden_layers(probe_image)):
            self.uses_hooks = False
            layers = self._find_hidden_layers(probe_image)
        self.layers = self._recorded_layers = [*layers, LOGITS_LAYER]

    def record_activations(self, image: Tensor) -> dict[Layer, Tensor]:
        """Return the activation of each of `layers` that runs for the 1×C×H×W `image`."""
        logits = self._run_model(image)
        return self._log.activations | {LOGITS_LAYER: logits.cpu()}

    def _begin_pass(self) -> AbstractContextManager[object]:
        self._log = _PassLog(self._recorded_layers)
        if self.uses_hooks:
            return _log_module_calls(self._model, self._log)
        return _OperationLogMode(self._log)

    def _run_model(self, image: Tensor) -> Tensor:
        with lock_device(self._wrapper.device), torch.no_grad():
            return run_seeded(self._wrapper.rng_sources, self._wrapper, image)

    def _find_hidden_layers(self, image: Tensor) -> list[Layer]:
        """Descend the call tree while its level is short enough, so that blocks stay whole."""
        logits_checksum = _compute_checksum(self._run_model(image))
        calls = self._log.stack[0].children

        def list_distinct_layers(level: list[_Call]) -> list[Layer]:
            """Omit the calls that repeat an earlier output, as Flatten does, or the logits."""
            layers = {_compute_checksum(image): LOGITS_LAYER, logits_checksum: LOGITS_LAYER}
            for call in level:
                layers.setdefault(call.checksum or (), call.layer)
            return [layer for layer in layers.values() if layer != LOGITS_LAYER]

        layers = list_distinct_layers(calls)
        while any(call.children for call in calls):
            # A call follows its children, since it may add to their output, as a residual sum does.
            calls = [
                each for call in calls for each in (*call.children, replace(call, children=[]))
            ]
            finer_layers = list_distinct_layers(calls)
            if len(finer_layers) > MAX_LAYER_COUNT and len(layers) >= MIN_LAYER_COUNT:
                break
            layers = finer_layers
        indices = torch.linspace(0, len(layers) - 1, min(len(layers), MAX_LAYER_COUNT)).round()
        return [layers[int(index)] for index in indices]
