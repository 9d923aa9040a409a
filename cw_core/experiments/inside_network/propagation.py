"""Measure how δ, and random noise of the same L2 norm, change each layer's activations."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cw_core import size_policy
from cw_core.engine.model.outputs import MASKED_LOGIT
from cw_core.engine.problem import compute_l2_norm
from cw_core.engine.result import Progress, Result
from cw_core.engine.search.runner import ProgressCallback
from cw_core.engine.task import enable_autograd
from cw_core.experiments.inside_network.feature_maps import arrange_as_maps, downsample_maps
from cw_core.experiments.inside_network.recording import LOGITS_LAYER, ActivationRecorder, Layer
from cw_core.experiments.transfer import perturb_to_norm

MAP_COUNT = 5  # the channels kept of a layer with spatial maps
UNIT_COUNT = 8  # the units kept of any other layer


class LayerResponse(NamedTuple):
    """One layer's response at each of P points x + α·δ."""

    layer: Layer
    shape: tuple[int, ...]  # channels×h×w if it has spatial maps, and otherwise its unit count
    is_token_grid: bool  # whether the maps are a transformer's patch tokens
    indices: list[int]  # of the channels or units that change most at x′, in descending order
    values: Tensor  # their activations: P×indices×h×w, or P×indices

    @property
    def has_maps(self) -> bool:
        return len(self.shape) == 3


@dataclass(frozen=True)
class Propagation:
    """The activations a along the line from x to x′.

    A relative change is ‖a(x + α·δ) − a(x)‖₂ / ‖a(x)‖₂, or NaN where a(x) = 0. Its column 0 is the
    input, and its column i is `responses[i - 1]`. The last is the logits.
    """

    result: Result
    alphas: Tensor  # P, from 0 to 1
    responses: list[LayerResponse]
    changes: Tensor  # P×(1 + layers): the relative changes under α·δ
    noise_changes: Tensor  # the same under α times the noise
    logits: Tensor  # P×classes
    noise_logits: Tensor  # classes, at α = 1
    uses_hooks: bool  # see `ActivationRecorder`
    omitted_layer_count: int  # of the layers that do not run, with one shape, at every point

    @property
    def layers(self) -> list[Layer]:
        return [response.layer for response in self.responses]


class _LayerTracker:
    """Compares one layer's activations with `reference`, and keeps only its most changed parts.

    Args:
        reference: the activation at x.
        adversarial: the activation at x′, by which the channels or units are ranked.
        image_size: the input's height and width, or None if a 3D activation is not a token grid.
    """

    def __init__(
        self, reference: Tensor, adversarial: Tensor, image_size: tuple[int, int] | None
    ) -> None:
        self.reference, self._image_size = reference, image_size
        differences = self._arrange_activation(adversarial - reference)
        self.shape = tuple(differences.shape)
        sizes = differences.reshape(len(differences), -1).norm(dim=1)
        count = MAP_COUNT if differences.ndim == 3 else UNIT_COUNT
        self.indices = sizes.argsort(descending=True, stable=True)[:count]
        self.changes: dict[int, float] = {}
        self.noise_changes: dict[int, float] = {}
        self.values: dict[int, Tensor] = {}

    def _arrange_activation(self, activation: Tensor) -> Tensor:
        maps = arrange_as_maps(activation, self._image_size) if self._image_size else None
        return activation.flatten() if maps is None else maps

    def add_activation(self, activation: Tensor, point_index: int, is_noise: bool) -> None:
        change = _compute_relative_change(activation, self.reference)
        (self.noise_changes if is_noise else self.changes)[point_index] = change
        if not is_noise:
            selected = self._arrange_activation(activation)[self.indices]
            self.values[point_index] = downsample_maps(selected) if selected.ndim == 3 else selected


def _compute_relative_change(activation: Tensor, reference: Tensor) -> float:
    reference_norm = float(reference.where(reference > MASKED_LOGIT, 0).norm())
    return float((activation - reference).norm()) / reference_norm if reference_norm else torch.nan


@enable_autograd()
def measure_propagation(
    model: nn.Module, result: Result, on_step: ProgressCallback | None = None
) -> Propagation:
    """Run `model` along x + α·δ and along x + α·noise, one image at a time.

    The noise is one Gaussian sample, scaled so that it has the L2 norm of δ after clipping.

    Args:
        model: the model that was attacked.
        result: an attack on one image.
        on_step: called after each forward pass.
    """
    x, adversarial = result.original.cpu(), result.adversarial.cpu()
    direction = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    noisy = perturb_to_norm(x, direction, compute_l2_norm((adversarial - x).flatten(1)))
    alphas = torch.linspace(0, 1, size_policy.PROPAGATION_POINT_COUNT.select(x.shape))
    recorder = ActivationRecorder(model, tuple(x.shape[1:]))
    trackers = _create_trackers(recorder, model, x, adversarial)

    logits, input_changes = torch.empty(2, len(alphas), result.logits.shape[1]), []
    points = [(is_noise, index) for is_noise in (False, True) for index in range(len(alphas))]
    for step, (is_noise, index) in enumerate(points):
        image = x.lerp(noisy if is_noise else adversarial, alphas[index])
        activations = recorder.record_activations(image)
        for layer, tracker in list(trackers.items()):
            if layer in activations and activations[layer].shape == tracker.reference.shape:
                tracker.add_activation(activations[layer], index, is_noise)
            else:
                del trackers[layer]
        logits[int(is_noise), index] = activations[LOGITS_LAYER][0]
        input_changes.append(_compute_relative_change(image, x))
        if on_step:
            on_step(Progress(step / len(points), step, 0, image[0], x[0]))

    def stack_changes(is_noise: bool) -> Tensor:
        columns = [t.noise_changes if is_noise else t.changes for t in trackers.values()]
        rows = torch.tensor([list(column.values()) for column in columns]).T
        return torch.cat([torch.tensor(input_changes).view(2, -1, 1)[int(is_noise)], rows], 1)

    responses = [
        LayerResponse(
            layer,
            tracker.shape,
            is_token_grid=len(tracker.shape) == 3 == tracker.reference.ndim,
            indices=tracker.indices.tolist(),
            values=torch.stack(list(tracker.values.values())),
        )
        for layer, tracker in trackers.items()
    ]
    return Propagation(
        result,
        alphas,
        responses,
        changes=stack_changes(is_noise=False),
        noise_changes=stack_changes(is_noise=True),
        logits=logits[0],
        noise_logits=logits[1, -1],
        uses_hooks=recorder.uses_hooks,
        omitted_layer_count=len(recorder.layers) - len(trackers),
    )


def _create_trackers(
    recorder: ActivationRecorder, model: nn.Module, x: Tensor, adversarial: Tensor
) -> dict[Layer, _LayerTracker]:
    """Return a tracker for each layer whose activations at `x` and `adversarial` have one shape."""
    references, others = map(recorder.record_activations, (x, adversarial))
    # The 3D activations of these modules are sequences, whose length may match a grid by chance.
    has_sequences = any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in model.modules())
    image_size = x.shape[2], x.shape[3]
    return {
        layer: _LayerTracker(
            reference, others[layer], None if has_sequences and reference.ndim == 3 else image_size
        )
        for layer in recorder.layers
        if (reference := references.get(layer)) is not None
        and layer in others
        and others[layer].shape == reference.shape
    }
