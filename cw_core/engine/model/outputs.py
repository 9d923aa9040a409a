"""Converting a model's output to logits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cw_core.engine.preemption import offer_preemption
from cw_core.errors import InputError

LOGIT_KEYS = ("logits", "logit", "out", "output")
MASKED_LOGIT = -1e9  # replaces −∞
TIE_BREAK_FRACTION = 0.01  # of the outputs' magnitude: well above the tolerance for success


class OutputFormat(NamedTuple):
    """How to read a model's output. No conversion changes the predicted class.

    Attributes:
        output_index: the position of the logits among several unnamed outputs.
        is_probability: the output sums to 1, or is one sigmoid. Its logarithm serves as logits.
        has_infinity: some classes are masked with −∞.
        has_ties: the output is discrete or saturates, so that classes can tie exactly. The tie
            goes to the lowest index, as with `argmax`.
    """

    output_index: int | None = None
    is_probability: bool = False
    has_infinity: bool = False
    has_ties: bool = False

    def convert_to_logits(self, scores: Tensor) -> Tensor:
        """Return N×classes logits for N×K `scores`. A single score stands for two classes."""
        if scores.shape[1] == 1:
            other = 1 - scores if self.is_probability else torch.zeros_like(scores)
            scores = torch.cat([other, scores], 1)
        if self.is_probability:
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        if self.has_infinity:
            scores = scores.clamp(min=MASKED_LOGIT)
        if self.has_ties:
            values = scores.detach()
            first, second = values.topk(2).values.split(1, 1)
            magnitude, _ = compute_logit_scale(values)
            bonus = TIE_BREAK_FRACTION * magnitude.clamp(min=1) * (first == second)
            scores = scores.scatter_add(1, values.argmax(1, keepdim=True), bonus)
        return scores


def detect_output_format(
    output: object, batch_size: int, model: nn.Module, ends_in_sigmoid: bool
) -> OutputFormat:
    """Return the format of `output`, which `model` returned for `batch_size` images."""
    index = None
    if _find_named_output(output) is None:
        index = _select_output_index(output, batch_size, model)
    scores = extract_scores(output, batch_size, index)
    dtype = _get_output_tensor(output, index).dtype
    machine_epsilon = torch.finfo(dtype).eps if dtype.is_floating_point else 0
    sums_to_one = (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3 + machine_epsilon).all()
    is_probability = ends_in_sigmoid if scores.shape[1] == 1 else bool(sums_to_one)
    # In half precision, large logits are integers too, and their ties depend on the device.
    is_discrete = machine_epsilon < 1e-4 and (scores == scores.round()).all()
    has_ties = bool(is_discrete or (scores.abs() <= 1).all())
    return OutputFormat(index, is_probability, bool(scores.isneginf().any()), has_ties)


def call_model(model: nn.Module, images: Tensor, index: int | None) -> Tensor:
    """Return the N×K float32 scores of `model` for N×C×H×W `images`.

    `model` may modify its input in place, require a batch size of 1, or fail at a batch size of 1.

    Args:
        index: see `OutputFormat.output_index`.
    """

    def run_batch(batch: Tensor) -> Tensor:
        return extract_scores(model(batch.clone()), len(batch), index)

    offer_preemption()
    try:
        return run_batch(images)
    except Exception as error:  # the model is the user's code, and can raise anything
        try:
            if len(images) == 1:
                return run_batch(torch.cat([images, images]))[:1]
            return torch.cat([run_batch(image) for image in images.split(1)])
        except Exception:
            raise error from None


def extract_scores(output: object, batch_size: int, index: int | None) -> Tensor:
    """Return the class scores in `output` as `batch_size`×K float32."""
    tensor = _get_output_tensor(output, index)
    if tensor.ndim == 2 and len(tensor) == batch_size and tensor.shape[1] > 1:
        return tensor.float()
    if not _has_one_row_per_image(tensor, batch_size):
        raise InputError(
            f"model must return logits of shape N×classes, got shape {tuple(tensor.shape)} "
            f"for {batch_size} image(s)."
        )
    if tensor.numel() == batch_size and not tensor.is_floating_point():
        raise InputError(
            f"model returns class indices ({tensor.dtype}), which do not show the number of "
            "classes. Remove its argmax, or return torch.nn.functional.one_hot(indices, count)."
        )
    return tensor.reshape(batch_size, -1).float()


def compute_logit_scale(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest magnitude and standard deviation, N×1, without masked classes.

    A class is masked if its logit is below −500, and 20 times the magnitude of all higher ones.
    """
    ordered = logits.sort(1, descending=True).values
    higher_magnitude = ordered.abs().cummax(1).values[:, 1:-1]
    is_gap = -ordered[:, 2:] > (20 * higher_magnitude).clamp(min=500)
    is_masked = torch.cat([torch.zeros_like(ordered[:, :2]), is_gap.cumsum(1)], 1) > 0
    magnitude = ordered.abs().masked_fill(is_masked, 0).amax(1, keepdim=True)
    live = ordered.masked_fill(is_masked, torch.nan)
    square_sum = ((live - live.nanmean(1, keepdim=True)) ** 2).nansum(1, keepdim=True)
    live_std = (square_sum / ((~is_masked).sum(1, keepdim=True) - 1)).sqrt()
    return magnitude, live_std.where(is_masked.any(1, keepdim=True), logits.std(1, keepdim=True))


def _has_one_row_per_image(tensor: Tensor, batch_size: int) -> bool:
    """Return whether `tensor` is `batch_size`×K, ignoring dimensions of length 1."""
    row_shape = tensor.squeeze().shape[batch_size > 1 :]
    return len(row_shape) <= 1 and (batch_size == 1 or tensor.shape[:1] == (batch_size,))


def _find_named_output(output: object) -> Tensor | None:
    if isinstance(output, Tensor):
        return output
    values = (
        output.get(key) if isinstance(output, Mapping) else getattr(output, key, None)
        for key in LOGIT_KEYS
    )
    return next((value for value in values if isinstance(value, Tensor)), None)


def _list_outputs(output: object) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, list | tuple) else []


def _get_output_tensor(output: object, index: int | None) -> Tensor:
    tensor = _find_named_output(output) if index is None else _list_outputs(output)[index]
    if not isinstance(tensor, Tensor):
        raise InputError(f"model must return logits, got {type(output).__name__}.")
    return tensor


def _select_output_index(output: object, batch_size: int, model: nn.Module) -> int:
    """Return the index of the one output that can be the logits. Raise if there are several."""
    tensors = {
        index: item
        for index, item in enumerate(_list_outputs(output))
        if isinstance(item, Tensor)
        and item.is_floating_point()
        and _has_one_row_per_image(item, batch_size)
    }
    tensors = {i: tensor for i, tensor in tensors.items() if tensor.ndim} or tensors  # not losses
    rows = {index: tensor.reshape(batch_size, -1) for index, tensor in tensors.items()}
    candidates = [
        index
        for index, row in rows.items()
        if not any(_is_by_product(row, rows[other], model) for other in rows.keys() - {index})
    ]
    if len(candidates) == 1:
        return candidates[0]
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors.values())
    contents = f"tensors of shapes {shapes}" if tensors else "no tensor of shape N×classes"
    raise InputError(
        f"model returns a {type(output).__name__} with {contents}, so its logits are ambiguous. "
        'Return them in a dict under "logits", or wrap the model in an nn.Module whose forward '
        "is `return self.model(x)[INDEX]`."
    )


def _is_by_product(tensor: Tensor, logits: Tensor, model: nn.Module) -> bool:
    """Return whether `tensor` is the softmax of `logits`, or wider features that produce them."""
    if tensor.shape == logits.shape:
        is_softmax = tensor.allclose(logits.softmax(1).to(tensor), 1e-3, 0)
        return is_softmax or tensor.allclose(logits.log_softmax(1).to(tensor), 1e-3, 1e-6)
    weight_shape = logits.shape[1], tensor.shape[1]
    return tensor.shape[1] > logits.shape[1] and any(
        layer(tensor.to(layer.weight)).allclose(logits.to(layer.weight), 1e-2, 1e-4)
        for layer in model.modules()
        if isinstance(layer, nn.Linear) and layer.weight.shape == weight_shape
    )
