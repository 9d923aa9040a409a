"""Backward pass differentiable approximation (BPDA) on unmodified code (Athalye et al., 2018).

A piecewise-constant operation, such as rounding, has a gradient of zero. Here it keeps its value,
and takes the gradient of a smooth surrogate. Integers cannot carry a gradient, so each integer or
boolean tensor that depends on the image is paired with a float surrogate, until it is converted
back to a float.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from cw_core.engine.model.wrapper import get_op_name
from cw_core.engine.problem import QUANTIZATION_STEP

type Rules = dict[str, Callable[..., Any]]  # by an operation's name, without its underscores


def attach_surrogate_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `value`, with the gradient of `surrogate` under BPDA and its own otherwise."""
    if has_torch_function((value, surrogate)):
        arguments = value, surrogate
        return handle_torch_function(attach_surrogate_gradient, arguments, *arguments)
    return value + 0 * surrogate


def substitute_gradient(surrogate: Tensor, value: Tensor) -> Tensor:
    """Return a tensor that equals `value`, and has the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach()).to(value)


def forward_with_interior_gradient(
    classifier: Callable[[Tensor], Tensor], images: Tensor
) -> Tensor:
    """Return the logits of `images`, with the gradient at a dithered point strictly inside (0, 1).

    That avoids singular gradients at black and white, and ties between equal pixels.
    """
    dither = torch.arange(images[0].numel(), device=images.device).view_as(images[0])
    dither = dither.to(images.dtype).sin()
    interior = images + dither * QUANTIZATION_STEP / 4
    interior = substitute_gradient(images, interior.clamp(QUANTIZATION_STEP, 1 - QUANTIZATION_STEP))
    if interior.requires_grad:
        interior.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    return substitute_gradient(classifier(interior), classifier(images.detach()))


def _identity(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _blend_branches(condition: Tensor, a: Any, b: Any) -> Any:
    """Return a surrogate of `torch.where(condition, a, b)`."""
    differentiable = [value for value in (a, b) if _has_gradient(value)]
    return differentiable[0] if len(differentiable) == 1 else condition * a + (1 - condition) * b


def _assign_rule(names: str, rule: Callable[..., Any]) -> Rules:
    return dict.fromkeys(names.split(), rule)


# Surrogates of the non-differentiable operations on floats.
SURROGATE_RULES: Rules = {
    **_assign_rule("round floor ceil trunc fix sign sgn heaviside threshold hardshrink", _identity),
    **_assign_rule("bernoulli poisson", _identity),
    **_assign_rule("remainder mod imod fmod frac", lambda a, *_: 0 * a),  # a rounding residual
    **_assign_rule("floor_divide floordiv ifloordiv", lambda a, b: a / b),
    **_assign_rule("gt ge greater greater_equal", lambda a, b: a - b),
    **_assign_rule("lt le less less_equal", lambda a, b: b - a),
    "bucketize": lambda a, edges, **_: a * len(edges),
    "attach_surrogate_gradient": lambda _value, surrogate: surrogate,
}
CAST_RULES = _assign_rule(
    "to type type_as byte char short int long bool half bfloat16 float double", _identity
)
# Surrogates of the operations on integer and boolean tensors.
INTEGER_RULES: Rules = {
    **CAST_RULES,
    **_assign_rule("and iand or ior bitwise_and bitwise_or", _identity),
    **_assign_rule("masked_fill setitem", lambda a, mask, b: _blend_branches(mask, b, a)),
    **_assign_rule("rshift irshift bitwise_right_shift", lambda a, bits: a / 2**bits),
    **_assign_rule("lshift ilshift bitwise_left_shift", lambda a, bits: a * 2**bits),
    **_assign_rule("invert logical_not", lambda a: -a),
    "where": _blend_branches,
}
_IN_PLACE_DUNDERS = {
    "__setitem__",
    *(f"__i{name}__" for name in ["add", "sub", "mul", "truediv", "floordiv", "mod"]),
}


def _has_gradient(value: object) -> bool:
    """Return whether `value` is a non-leaf tensor in the autograd graph. Weights are leaves."""
    return isinstance(value, Tensor) and value.grad_fn is not None


def is_in_place_op(full_name: str) -> bool:
    return full_name in _IN_PLACE_DUNDERS or full_name == f"{full_name.strip('_')}_"


def find_surrogate_rule(name: str, args: Any, surrogate_args: Any) -> Callable[..., Any] | None:
    """Return the surrogate of the operation `name`, or None if it serves as its own.

    Args:
        surrogate_args: `args`, with each tensor that depends on the image in differentiable form.
    """
    has_float_gradient = [
        _has_gradient(surrogate) and value.is_floating_point()
        for value, surrogate in zip(args, surrogate_args, strict=True)
    ]
    if name == "setitem" and (not _has_gradient(surrogate_args[1]) or has_float_gradient[2]):
        return None
    if name in ("mul", "imul", "rmul") and any(has_float_gradient):
        # The gradient passes a boolean factor whether it is true or false.
        is_boolean = [getattr(value, "dtype", None) == torch.bool for value in args]
        return (lambda *values: values[is_boolean.index(False)]) if any(is_boolean) else None
    if name in ("where", "masked_fill") and not _has_gradient(surrogate_args[name != "where"]):
        return None  # the condition is constant
    return SURROGATE_RULES.get(name) or INTEGER_RULES.get(name)


class StraightThroughMode(TorchFunctionMode):
    """Applies the surrogate rules during one forward pass, in the calling thread.

    Attributes:
        non_differentiable_ops: the names of those that the pass applied to the images.
    """

    def __init__(self) -> None:
        super().__init__()
        self.non_differentiable_ops: set[str] = set()
        # By id: the integer tensor, referenced so that its id stays unique, and its surrogate.
        self._float_surrogates: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, full_name = kwargs or {}, get_op_name(func)
        name = "floor_divide" if kwargs.get("rounding_mode") else full_name.strip("_")
        surrogate_args = self._substitute_surrogates(args)
        operands = args if name in SURROGATE_RULES else args[:1] if name in CAST_RULES else ()
        is_non_differentiable = any(map(_has_gradient, operands))
        if surrogate_args is args and not is_non_differentiable:
            return func(*args, **kwargs)

        is_in_place = is_in_place_op(full_name)
        surrogate = None
        # A float surrogate is invalid in some positions, such as an index.
        with suppress(RuntimeError, TypeError, IndexError, ValueError):
            first, *rest = surrogate_args
            first = first.clone() if is_in_place else first
            if rule := find_surrogate_rule(name, args, surrogate_args):
                surrogate = rule(first, *rest)
            else:
                surrogate = func(first, *rest, **kwargs)
                surrogate = first if is_in_place else surrogate
        result = func(*args, **kwargs)
        if name in CAST_RULES and surrogate_args is args and _has_gradient(result):
            return result  # a cast between float types
        if is_non_differentiable:
            self.non_differentiable_ops.add(name)
        attached = self._attach_gradient(args[0] if is_in_place else result, surrogate)
        if is_in_place and attached is not args[0]:
            args[0].copy_(attached)
        return result if is_in_place else attached

    def _substitute_surrogates(self, value: Any) -> Any:
        """Replace integer tensors by their surrogates. Return `value` itself if there are none."""
        if self._float_surrogates and type(value) in (list, tuple):
            items = [self._substitute_surrogates(item) for item in value]
            has_changed = any(new is not old for new, old in zip(items, value, strict=True))
            return type(value)(items) if has_changed else value
        return self._float_surrogates.get(id(value), (None, value))[1]

    def _attach_gradient(self, result: Any, surrogate: Any) -> Any:
        """Return `result` with the gradient of `surrogate`, or pair them if it is an integer."""
        if type(result) is tuple and type(surrogate) is tuple:
            return tuple(map(self._attach_gradient, result, surrogate, strict=True))
        if not (isinstance(result, Tensor) and _has_gradient(surrogate)):
            return result
        if result.is_floating_point():
            return substitute_gradient(surrogate, result)
        self._float_surrogates[id(result)] = result, substitute_gradient(surrogate, result.float())
        return result
