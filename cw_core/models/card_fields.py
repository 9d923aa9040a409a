"""The schema of a model card's JSON, which docs/models.md documents."""

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import PurePath
from typing import Any

from cw_core.data.input_format import INTERPOLATIONS
from cw_core.errors import InputError

UNSUPPORTED_FORMATS = {
    ".onnx": "ONNX",
    ".h5": "HDF5",
    ".hdf5": "HDF5",
    ".keras": "Keras",
    ".pb": "TensorFlow",
    ".tflite": "TensorFlow Lite",
}
WEIGHTS_INCLUDED = "included"  # the value of "weights" if the architecture loads its own

type FieldValidator = Callable[[Any], bool]


def _is_nonempty_string(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_positive_integer(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_list_of(value: Any, is_valid: FieldValidator, lengths: Sequence[int]) -> bool:
    return isinstance(value, list) and len(value) in lengths and all(map(is_valid, value))


def _is_scalar_or_list(value: Any, is_valid: FieldValidator, lengths: Sequence[int]) -> bool:
    return is_valid(value) or _is_list_of(value, is_valid, lengths)


def _is_positive_number(value: Any) -> bool:
    return _is_finite_number(value) and value > 0


def _is_class_name(value: Any) -> bool:
    return _is_nonempty_string(value) or type(value) is int


_REQUIRED_FIELDS = ("architecture", "weights", "input_size", "samples")
# For each field, a description of its valid values, and their validator.
_SCHEMA: dict[str, tuple[str, FieldValidator]] = {
    "architecture": (
        "an import path, such as model.Net",
        lambda value: _is_nonempty_string(value) and "." in value.replace(":", ".").strip("."),
    ),
    "arguments": ("an object", lambda value: isinstance(value, dict)),
    "weights": ("the name of a safetensors file or a PyTorch checkpoint", _is_nonempty_string),
    "input_size": (
        "[channels, height, width], with 1 or 3 channels",
        lambda value: _is_list_of(value, _is_positive_integer, [3]) and value[0] in (1, 3),
    ),
    "mean": (
        "one number, or one for each channel",
        lambda value: _is_scalar_or_list(value, _is_finite_number, [1, 3]),
    ),
    "std": (
        "one positive number, or one for each channel",
        lambda value: _is_scalar_or_list(value, _is_positive_number, [1, 3]),
    ),
    "resize": (
        "the shorter side, or [height, width]",
        lambda value: _is_scalar_or_list(value, _is_positive_integer, [2]),
    ),
    "interpolation": (f"one of {', '.join(INTERPOLATIONS)}", lambda value: value in INTERPOLATIONS),
    "crop": ("round or floor", lambda value: value in ("round", "floor")),
    "classes": (
        "a list of two or more names",
        lambda value: _is_list_of(value, _is_class_name, range(2, 10**6)),
    ),
    "samples": ("the name of a directory or a .npz file", _is_nonempty_string),
    "description": ("a string", lambda value: isinstance(value, str)),
    "accuracy": ("a number in [0, 1]", lambda value: _is_finite_number(value) and 0 <= value <= 1),
    "logit_scale": ("a positive number", _is_positive_number),
    "checkpoint_key": ("a non-empty string", _is_nonempty_string),
    "skip_weights": ("a non-empty string", _is_nonempty_string),
    "teacher": ("the name of a weights file", _is_nonempty_string),
    "training": ("an object", lambda value: isinstance(value, dict)),
}


def validate_card_fields(fields: object) -> dict[str, Any]:
    """Return the parsed JSON `fields` as keyword arguments for `Card`, or raise InputError.

    The error message is a clause, to which the caller adds the card's name.
    """
    if not isinstance(fields, dict):
        raise InputError(f"it must contain one JSON object, got {type(fields).__name__}.")
    fields = {key: value for key, value in fields.items() if value is not None}
    for key, value in fields.items():
        if key not in _SCHEMA:
            suggestions = ", ".join(get_close_matches(key, _SCHEMA, 1) or _SCHEMA)
            raise InputError(f'"{key}" is not one of its fields ({suggestions}).')
        expected, is_valid = _SCHEMA[key]
        if not is_valid(value):
            raise InputError(f'"{key}" must be {expected}, got {reprlib.repr(value)}.')
    for key in _REQUIRED_FIELDS:
        if key not in fields:
            raise InputError(f'"{key}" is missing.')
    reject_unsupported_format(fields["weights"])

    fields = {
        key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()
    }
    channel_count, height, width = fields["input_size"]
    for key in {"mean", "std"} & set(fields):
        fields[key] = tuple(map(float, _ensure_tuple(fields[key])))
        if len(fields[key]) not in (1, channel_count):
            raise InputError(
                f'"{key}" must have one number, or one for each channel ({channel_count}), '
                f"got {len(fields[key])}."
            )
    resize = _ensure_tuple(fields.get("resize", max(height, width)))
    if resize[0] < height or resize[-1] < width:
        raise InputError(
            f'"resize" must be at least the {height}×{width} of "input_size", which is cropped '
            f"from it, got {fields['resize']}."
        )
    class_names = [str(name) for name in fields.get("classes", ())]
    return fields | {"classes": disambiguate_names(class_names)}


def reject_unsupported_format(file_name: str) -> None:
    """Raise InputError if the suffix of `file_name` is that of another framework's models."""
    if format_name := UNSUPPORTED_FORMATS.get(PurePath(file_name).suffix.lower()):
        raise InputError(
            f"{file_name} is in the {format_name} format, which is not supported. Use a PyTorch "
            "module, with its weights in a safetensors file or a checkpoint from torch.save."
        )


def disambiguate_names(names: Sequence[str]) -> tuple[str, ...]:
    """Append the index to each duplicate name: ImageNet has "crane (134)" and "crane (517)"."""
    counts = Counter(names)
    return tuple(
        f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)
    )


def _ensure_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
