"""Running the caller's model, which verifies every result, without modifying it."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from cw_core.engine.model.outputs import call_model, detect_output_format, extract_scores
from cw_core.engine.model.random_state import detect_rng_sources, shared_state_lock
from cw_core.engine.validation import describe_channels_last
from cw_core.errors import InputError

_DATA_MOVEMENT_OPS = {
    *("view", "reshape", "squeeze", "unsqueeze", "flatten", "__getitem__"),
    *("to", "float", "clone", "cat", "zeros_like"),
}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class ModelWrapper:
    """Runs `model` on its own device and in its own precision.

    The constructor records one forward pass of `image` (1×C×H×W), trying `dtype` first.

    Attributes:
        first_logits: the logits of `image`.
        rng_sources: the random number generators that the pass drew from.
        returns_score_matrix: whether the output is a bare N×classes tensor.
        needs_autograd: whether the pass fails under no_grad, as an inner optimisation may.
        operations: the name and scalar arguments of each torch function that it called.
        machine_epsilon: that of the least precise floating-point type that it computed in.
    """

    def __init__(self, model: nn.Module, image: Tensor, dtype: torch.dtype) -> None:
        self.model = model
        weights = [w for w in chain(model.parameters(), model.buffers()) if w.is_floating_point()]
        self.device = weights[0].device if weights else image.device
        # The images' dtype comes first, since a model may cast its input after preprocessing it.
        dtypes = dict.fromkeys([dtype, torch.float32, *(w.dtype for w in weights)])
        errors = []
        with shared_state_lock, reject_weight_updates(model):
            for self.needs_autograd, self.dtype, batch_size in product(
                [False, True], dtypes, [1, 2]
            ):
                batch = image.to(self.device, self.dtype).repeat(batch_size, 1, 1, 1)
                try:
                    logits, self.rng_sources = detect_rng_sources(partial(self._record_pass, batch))
                    break
                except InputError:
                    raise
                except Exception as error:  # the model is the user's code, and can raise anything
                    errors.append(error)
            else:
                cause = errors[2 * len(dtypes) - 2]  # one image, in the weights' dtype
                shape = tuple(image.shape[1:])
                raise InputError(
                    f"model raised {type(cause).__name__} on images of shape {shape}: {cause} "
                    f"{describe_channels_last(shape)}".strip()
                ) from cause
        self.first_logits = logits[:1].to(image.device)

    def _record_pass(self, images: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.needs_autograd), preserve_model_state(self.model):
            with OperationLog() as log:
                output = self.model(images.clone())
            ends_in_sigmoid = "sigmoid" in log.last_arithmetic_op
            self.output_format = detect_output_format(
                output, len(images), self.model, ends_in_sigmoid
            )
        self.operations = log.operations
        self.machine_epsilon = max(torch.finfo(each).eps for each in (self.dtype, *log.dtypes))
        scores = extract_scores(output, len(images), self.output_format.output_index)
        logits = self.output_format.convert_to_logits(scores.detach())
        self.returns_score_matrix = isinstance(output, Tensor) and output.shape == logits.shape
        return logits

    @property
    def operation_names(self) -> set[str]:
        return {name for name, *_ in self.operations}

    def __call__(self, images: Tensor) -> Tensor:
        is_grad_enabled = torch.is_grad_enabled()
        with (
            torch.set_grad_enabled(is_grad_enabled or self.needs_autograd),
            preserve_model_state(self.model),
        ):
            converted = images.to(self.device, self.dtype)
            scores = call_model(self.model, converted, self.output_format.output_index)
        scores = scores if is_grad_enabled else scores.detach()
        return self.output_format.convert_to_logits(scores).to(images.device)


@contextmanager
def reject_weight_updates(model: nn.Module) -> Iterator[None]:
    """Restore the parameters of `model` and their gradients on exit, and raise if any changed."""
    saved = [
        (name, weight, weight.detach().clone(), weight.grad)
        for name, weight in model.named_parameters()
        if not weight.is_meta and not nn.parameter.is_lazy(weight)
    ]
    changed_names = []
    try:
        yield
    finally:
        for name, weight, values, gradient in saved:
            weight.grad = gradient
            if not torch.equal(weight, values) and not values.isnan().any():
                weight.data.copy_(values)
                changed_names.append(name)
        if changed_names:
            raise InputError(
                f"model updates its parameter {changed_names[0]!r} in its forward pass, so an "
                "image's logits depend on earlier calls. The parameters have been restored. "
                "Adapt a fresh copy of them for each image inside forward, or turn off the "
                "adaptation."
            )


@contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore its modes, attributes and buffers on exit."""
    with shared_state_lock:
        saved_attributes = [(module, dict(vars(module))) for module in model.modules()]
        saved_buffers = [
            (module, name, buffer, buffer.clone())
            for module, _ in saved_attributes
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        try:
            for module, attributes in saved_attributes:
                # The pass gets copies of the containers in which it might keep a history.
                for name in attributes.keys() - _MODULE_INTERNALS:
                    if isinstance(attributes[name], list | dict | set | deque):
                        vars(module)[name] = copy.copy(attributes[name])
                if isinstance(module, _NormBase):
                    module.training = False
            if model.training:  # otherwise any dropout that is still active is intentional
                with suppress(NotImplementedError):  # torch.export fixes the mode permanently
                    model.eval()
            yield
        finally:
            for module, attributes in saved_attributes:
                for added_name in vars(module).keys() - attributes.keys():
                    del vars(module)[added_name]
                vars(module).update(attributes)
            for module, name, buffer, saved_values in saved_buffers:
                module._buffers[name] = buffer
                if not torch.equal(buffer, saved_values):
                    buffer.data.copy_(saved_values)


class OperationLog(TorchFunctionMode):
    """Records each operation with its scalar arguments, and the dtypes of the results."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[tuple[Any, ...]] = []
        self.last_arithmetic_op = ""
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name, arguments = get_op_name(func), (*args, *(kwargs or {}).values())
        scalars = (value for value in arguments if isinstance(value, int | float | str))
        self.operations.append((name, *scalars))
        if isinstance(result, Tensor) and result.is_floating_point():
            self.dtypes.add(result.dtype)
            if name not in _DATA_MOVEMENT_OPS:
                self.last_arithmetic_op = name
        return result


def get_op_name(func: object) -> str:
    """Return the name of a torch function, without the overload that torch.export appends."""
    return getattr(func, "__name__", "").partition(".")[0]
