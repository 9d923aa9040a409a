"""A second autograd graph, built beside a forward pass that itself runs without gradients.

The model sees plain tensors, so it behaves exactly as in inference. Each tensor that depends on
the image is paired with a differentiable surrogate, by repeating the operation on surrogates. That
bypasses custom backward passes, hooks, `detach`, `no_grad` and checkpointing. Non-differentiable
operations follow the rules of BPDA, and bounded elementwise functions get a secant slope.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cw_core.engine.gradients.bpda import find_surrogate_rule, is_in_place_op
from cw_core.engine.model.wrapper import get_op_name

SECANT_WIDTH = 0.25  # on each side, relative to the standard deviation of the function's input
# Operations that turn logits into other logits. After any other, the earlier logits are kept.
_AFFINE_OPS = {"add", "sub", "rsub", "mul", "div", "truediv", "neg", "getitem", "index_select"}


class PixelMap(NamedTuple):
    """Approximates preprocessing: output value i is `gain` times input value `sources[i]`."""

    sources: Tensor
    gain: float

    def apply(self, images: Tensor) -> Tensor:
        return self.gain * images.flatten(1)[:, self.sources].view_as(images)


class _WithGradientOf(torch.autograd.Function):
    """A float copy of `value`, whose gradient goes to `surrogate`. It tolerates infinite values."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.to(value.dtype if value.is_floating_point() else torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient.nan_to_num(0, 0, 0)


class SurrogateGraphMode(TorchFunctionMode):
    """Tracks one forward pass of `images` (N×C×H×W), in the calling thread.

    Args:
        images: differentiable. The model must be called on `self.input`, under no_grad.
        class_count: the width of the tensors that count as logits.
        pixel_map: if given, it replaces the gradient of everything up to `preprocessed`.

    Attributes:
        preprocessed: the last tensor of the images' shape that the rest of the model consumed.
        inner_logits: the surrogates of the N×classes tensors before any softmax, argmax or vote.
            An ensemble has several.
    """

    def __init__(self, images: Tensor, class_count: int, pixel_map: PixelMap | None) -> None:
        super().__init__()
        self.input = self.preprocessed = images.detach()
        self.images, self.logit_shape = images, (len(images), class_count)
        self.mapped_images = pixel_map.apply(images) if pixel_map else None
        # By id: the tensor, referenced so that its id stays unique, and its surrogate.
        self._surrogates: dict[int, tuple[Tensor, Tensor]] = {id(self.input): (self.input, images)}
        self.inner_logits: dict[int, Tensor] = {}
        self._derived_from_logits: set[int] = set()

    def attach_gradient(self, value: Any) -> Any:
        """Return `value` with each tracked tensor replaced by a differentiable copy."""
        if type(value) in (list, tuple):
            return type(value)(map(self.attach_gradient, value))
        if id(value) not in self._surrogates:
            return value
        return _WithGradientOf.apply(value.detach(), self._surrogates[id(value)][1])

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, full_name = kwargs or {}, get_op_name(func)
        operands = _list_tensors((*args, *kwargs.values()))
        images = [t for t in operands if t.shape == self.images.shape and t.is_floating_point()]
        if self.mapped_images is not None:
            self._surrogates.update({id(t): (t, self.mapped_images) for t in images})
        is_tracked = any(id(tensor) in self._surrogates for tensor in operands)
        is_in_place = is_in_place_op(full_name) or bool(kwargs.get("inplace"))
        if is_in_place:  # the surrogate needs the operands before they are overwritten
            surrogate = is_tracked and self._compute_surrogate(func, args, kwargs, is_in_place)
            result, output = func(*args, **kwargs), args[0]
        else:
            result = output = func(*args, **kwargs)
            if not _list_tensors([result]):
                return result
            surrogate = is_tracked and self._compute_surrogate(func, args, kwargs, is_in_place)
        may_be_alias = is_tracked and not is_in_place and id(operands[0]) in self._surrogates
        if may_be_alias and _is_alias(output, operands[0]):  # as from detach or .data
            surrogate = self._surrogates[id(operands[0])][1]
        outputs = _list_tensors([output])
        if images and outputs and outputs[0].shape != self.images.shape:
            self.preprocessed = images[0]
        for tensor, partner in zip(outputs, _list_tensors([surrogate]), strict=False):
            if partner.requires_grad and partner.shape == tensor.shape:
                self._surrogates[id(tensor)] = tensor, partner
                self._track_logits(full_name.strip("_"), operands, tensor, partner)
        return result

    def _compute_surrogate(
        self, func: Callable[..., Any], args: Any, kwargs: Any, is_in_place: bool
    ) -> Any:
        name = "floor_divide" if kwargs.get("rounding_mode") else get_op_name(func).strip("_")
        # A float surrogate is invalid in some positions, and some operations have no derivative.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            suppress(RuntimeError, TypeError, IndexError, ValueError),
        ):
            first, *rest = surrogate_args = self.attach_gradient(args)
            if is_in_place:
                first = first.clone()
            if name == "attach_surrogate_gradient" and first.requires_grad:
                return first
            if name in ("one_hot", "getitem", "embedding") and (
                lookup := _differentiate_lookup(func, args, surrogate_args)
            ):
                return lookup[0]
            if rule := find_surrogate_rule(name, args, surrogate_args):
                return rule(first, *rest)
            is_unary = not is_in_place and not _list_tensors([*rest, *kwargs.values()])
            if is_unary and _is_bounded_elementwise(func, tuple(rest), tuple(kwargs.items())):
                return _apply_secant(lambda value: func(value, *rest, **kwargs), first)
            named = {key: self.attach_gradient(value) for key, value in kwargs.items()}
            surrogate = func(first, *rest, **named)
            return first if is_in_place else surrogate
        return None

    def _track_logits(
        self, name: str, operands: list[Tensor], tensor: Tensor, surrogate: Tensor
    ) -> None:
        consumed = [id(each) for each in operands if id(each) in self.inner_logits]
        is_derived = any(id(each) in self._derived_from_logits for each in operands)
        is_logits = tensor.shape == self.logit_shape and tensor.is_floating_point()
        if tensor.ndim == 4 and tensor.shape[2:] != (1, 1):  # another pass through the network
            return
        if is_derived or (consumed and not (is_logits and name.removeprefix("i") in _AFFINE_OPS)):
            self._derived_from_logits.add(id(tensor))
        elif is_logits:
            for key in consumed:
                self.inner_logits.pop(key, None)
            self.inner_logits[id(tensor)] = surrogate


def _list_tensors(values: Any) -> list[Tensor]:
    """Return the tensors among `values`, and in any list or tuple among them."""
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [value for group in nested for value in group if isinstance(value, Tensor)]


def _is_alias(a: object, b: Tensor) -> bool:
    if not isinstance(a, Tensor) or a.shape != b.shape:
        return False
    return a.stride() == b.stride() and a.data_ptr() == b.data_ptr()


def _is_bounded_elementwise(func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        return _test_bounded_elementwise(func, args, kwargs)
    except Exception:  # it takes no vector, or its arguments are not hashable
        return False


@lru_cache(maxsize=1024)
def _test_bounded_elementwise(func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Return whether `func` is like sigmoid, clamp or sin, whose derivative can mislead."""
    values = torch.tensor([-1e6, -3, -0.7, 0.2, 0.9, 4, 1e6], dtype=torch.float32, device="cpu")
    try:
        together = func(values, *args, **dict(kwargs))
        separately = torch.cat([func(value, *args, **dict(kwargs)) for value in values.split(1)])
        is_elementwise = together.shape == values.shape and together.allclose(separately)
    except Exception:  # cached, so that it is not tried again at every step
        return False
    return bool(is_elementwise and together.is_floating_point() and together.abs().max() < 1e3)


def _apply_secant(function: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
    """Return a surrogate of `function(value)`, with its slope over a wide interval."""
    center = value.detach()
    spread = center.reshape(len(center), -1).std(1, correction=0).clamp(min=1e-3)
    width = SECANT_WIDTH * spread.view(-1, *[1] * (center.ndim - 1))
    slope = (function(center + width) - function(center - width)) / (2 * width)
    return function(center) + slope * (value - center)


def _differentiate_lookup(func: Callable[..., Any], args: Any, surrogate_args: Any) -> list[Tensor]:
    """Return [a surrogate of a table lookup], by central differences in the index, or []."""
    name = get_op_name(func)
    position = int(name == "__getitem__")
    index, surrogate = args[position], surrogate_args[position]
    if not isinstance(index, Tensor) or index is surrogate or index.dtype == torch.bool:
        return []
    size = func(*args).shape[-1] if name == "one_hot" else len(args[1 - position])
    step = max(1, size // 8)

    def look_up(offset: int) -> Tensor:
        shifted = (index + offset).clamp(0, size - 1)
        if name == "one_hot":
            return func(shifted, size).float()  # type: ignore[no-any-return]
        return func(*args[:position], shifted, *args[position + 1 :]).detach().float()  # type: ignore[no-any-return]

    slope = (look_up(step) - look_up(-step)) / (2 * step)
    return [slope * surrogate.view(*index.shape, *[1] * (slope.ndim - index.ndim))]
