"""Diagnosing gradient masking and randomness in a model, on a synthetic probe image."""

import threading
import weakref
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from cw_core import size_policy
from cw_core.engine.cuda_graphs import GraphCache, retry_on_out_of_memory
from cw_core.engine.device import has_fast_bfloat16, lock_device
from cw_core.engine.gradients.bpda import StraightThroughMode
from cw_core.engine.gradients.checks import check_local_slope
from cw_core.engine.gradients.surrogates import Surrogate, compute_probe_gradient
from cw_core.engine.model.consistency import check_consistency
from cw_core.engine.model.copies import Fingerprint, ModelCopy
from cw_core.engine.model.outputs import OutputFormat, compute_logit_scale
from cw_core.engine.model.random_state import Classifier, RNGSources, run_seeded, seed_rng
from cw_core.engine.model.wrapper import ModelWrapper, OperationLog, reject_weight_updates
from cw_core.engine.network import Network
from cw_core.engine.problem import DIVISION_EPSILON, create_problem, quantize_to_8_bit

type Shape = tuple[int, ...]
COPY_TOLERANCE = 0.05  # relative to the logits' standard deviation
MAX_MISSED_FRACTION = 0.05  # of the grey pixels; a gradient that is zero on more is masked
_HOST_SYNCHRONIZING_OPS = {
    *("cpu", "numpy", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__"),
    *("tensor", "as_tensor", "new_tensor"),
}


@dataclass(frozen=True)
class Diagnosis:
    """What the probe image showed of a model.

    Attributes:
        copy: None if no copy reproduces the model's logits.
        logits: those of the probe image.
        non_differentiable_ops: the names of operations whose true gradient is zero.
        has_bpda_gradient: whether the straight-through gradient is non-zero. An ordinary network
            can be locally constant at the probe image too.
        has_masked_gradient: the true gradient is zero on pixels where the BPDA gradient is not.
        is_singular: the gradient is infinite or zero at black or white, as with sqrt or clamp.
        misses_pixels: even the BPDA gradient is zero on many pixels, as behind a clamp.
        is_suspect: the true gradient may not lead to the nearest adversarial image.
        is_misleading: the gradient may be locally right and still of no use, since the outputs
            saturate in [0, 1] or come from an inner optimisation.
        synchronizes_with_host: the forward pass of `copy` does, so no CUDA graph can capture it.
        surrogate_cache: the surrogates of `copy`, once they have been needed.
    """

    image_shape: Shape
    copy: ModelCopy | None
    logits: Tensor
    is_stochastic: bool
    non_differentiable_ops: frozenset[str]
    has_bpda_gradient: bool
    has_true_gradient: bool
    has_masked_gradient: bool
    is_singular: bool
    misses_pixels: bool
    is_suspect: bool
    is_misleading: bool
    supports_bfloat16: bool
    synchronizes_with_host: bool
    graph_cache: GraphCache = field(default_factory=GraphCache)
    surrogate_cache: dict[RNGSources, list[Surrogate]] = field(default_factory=dict)

    @cached_property
    def bfloat16_model(self) -> ModelCopy | None:
        """The copy in bfloat16, if that is faster on this CPU and gives about the same logits.

        It depends on the model and the machine, never on the batch size.
        """
        is_useful = self.supports_bfloat16 and size_policy.USE_BFLOAT16.select(self.image_shape)
        cpu = torch.device("cpu")
        if not (self.copy and is_useful and self.copy.device == cpu and has_fast_bfloat16(cpu)):
            return None
        image, output_format = create_probe_image(self.image_shape), self.copy.output_format
        return _build_verified_copy(
            self.copy.model, image, self.logits, output_format, frozenset(), torch.bfloat16
        )


_diagnoses = weakref.WeakKeyDictionary[nn.Module, tuple[Fingerprint, Diagnosis]]()
_lock = threading.Lock()


def diagnose_model(wrapper: ModelWrapper, image_shape: Shape, device: torch.device) -> Diagnosis:
    """Return the diagnosis, cached until the model's attributes, weights or operations change."""
    behaviour = wrapper.dtype, wrapper.operations, wrapper.rng_sources, wrapper.output_format
    fingerprint = Fingerprint.compute(wrapper.model, image_shape, device, behaviour)
    with _lock:
        entry = _diagnoses.get(wrapper.model)
    if not (entry and entry[0].matches(fingerprint)):
        with lock_device(device), reject_weight_updates(wrapper.model):
            entry = fingerprint.clone_tensors(), _run_diagnostics(wrapper, image_shape, device)
        with _lock:
            _diagnoses[wrapper.model] = entry
    return entry[1]


def create_probe_image(image_shape: Shape) -> Tensor:
    """Return 1×C×H×W: noise that reaches 0 and 1, above constant black, white and grey bands."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(1, *image_shape, generator=generator, dtype=torch.float32)
    image = quantize_to_8_bit((1.2 * uniform - 0.1).clamp(0, 1))
    for band, value in zip(image.chunk(6, dim=2)[3:], (0, 1, 128 / 255), strict=False):
        band.fill_(value)
    return image


@retry_on_out_of_memory
def _run_diagnostics(wrapper: ModelWrapper, image_shape: Shape, device: torch.device) -> Diagnosis:
    # Freeing one large block raises glibc's mmap threshold, which saves page faults in each step.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    image, sources = create_probe_image(image_shape).to(device), wrapper.rng_sources
    with torch.no_grad():
        logits = run_seeded(sources, wrapper, image)
    is_stochastic = check_consistency(wrapper, image, logits)
    copy = None
    if not wrapper.needs_autograd:
        copy = _build_verified_copy(wrapper.model, image, logits, wrapper.output_format, sources)
    classifier: Classifier = partial(run_seeded, sources, copy or wrapper)
    log = OperationLog()
    if copy:
        with torch.no_grad(), seed_rng(sources, 0), log:
            copy(image)
    mode = StraightThroughMode()

    def run_with_bpda(images: Tensor) -> Tensor:
        with mode:
            return classifier(images)

    _, bpda_gradient = _, true_gradient = compute_probe_gradient(run_with_bpda, image)
    if mode.non_differentiable_ops:
        _, true_gradient = compute_probe_gradient(classifier, image)
    is_bpda_redundant = true_gradient.any() and _normalize_gradient(bpda_gradient).allclose(
        _normalize_gradient(true_gradient), atol=1e-4
    )
    ops = frozenset(() if is_bpda_redundant else mode.non_differentiable_ops)
    is_masked = _compute_missed_fraction(true_gradient, bpda_gradient, image) > MAX_MISSED_FRACTION
    is_singular = _is_singular(bpda_gradient if is_masked else true_gradient, image)
    # On a stochastic model, the next sample has a gradient on other pixels.
    missed_fraction = _compute_missed_fraction(bpda_gradient, torch.ones_like(image), image)
    misses_pixels = missed_fraction > (0.5 if is_stochastic else MAX_MISSED_FRACTION)
    is_in_unit_range = bool(((logits >= 0) & (logits <= 1)).all())
    is_misleading = (
        wrapper.output_format.is_probability
        or is_in_unit_range
        or bool(wrapper.operation_names & {"grad", "backward"})
    )
    is_suspect = (
        bool(ops)
        or is_misleading
        or not true_gradient.any()
        or not _check_slope(classifier, image, logits)
    )
    return Diagnosis(
        image_shape,
        copy,
        logits,
        is_stochastic,
        ops,
        has_bpda_gradient=bool(bpda_gradient.any()),
        has_true_gradient=bool(true_gradient.any()),
        has_masked_gradient=is_masked,
        is_singular=is_singular,
        misses_pixels=misses_pixels,
        is_suspect=is_suspect,
        is_misleading=is_misleading,
        supports_bfloat16=not (sources or is_singular or is_suspect or misses_pixels),
        synchronizes_with_host=any(name in _HOST_SYNCHRONIZING_OPS for name, *_ in log.operations),
    )


def _check_slope(classifier: Classifier, image: Tensor, logits: Tensor) -> bool:
    network = Network(classifier, classifier, tuple(image.shape[1:]), image.device)
    kappa = logits.new_zeros(1, 1)
    problem = create_problem(image, logits, logits.argmax(1, keepdim=True), kappa, 0)
    return bool(check_local_slope(network, problem, distances=(1,)))


def _compute_missed_fraction(gradient: Tensor, reference: Tensor, image: Tensor) -> float:
    """Return the fraction of grey pixels on which `gradient` is zero and `reference` is not."""
    is_grey = (image > 0) & (image < 1)
    if not is_grey.any():
        return float(not gradient.any())
    gradient, reference = (_normalize_gradient(g[is_grey]).abs() for g in (gradient, reference))
    return float(((gradient < 1e-6) & (reference > 1e-3)).float().mean())


@torch.no_grad()
def _build_verified_copy(
    model: nn.Module,
    image: Tensor,
    logits: Tensor,
    output_format: OutputFormat,
    sources: RNGSources,
    dtype: torch.dtype = torch.float32,
) -> ModelCopy | None:
    """Return a copy of `model` in `dtype` that reproduces `logits` on `image`, and has no state."""
    magnitude, logit_std = compute_logit_scale(logits)
    is_live = logits.abs() <= magnitude
    # Channels-last is faster on a CPU, but a model that calls .view() may reject it.
    preferred_formats = [] if image.is_cuda else [torch.channels_last]
    for memory_format in (*preferred_formats, torch.contiguous_format):
        try:
            copy = ModelCopy(model, image.device, dtype, memory_format, output_format)
            with torch.enable_grad():
                first, _ = compute_probe_gradient(partial(run_seeded, sources, copy), image)
            if first is None and memory_format == torch.channels_last:
                continue
            second, third = (run_seeded(sources, copy, image) for _ in range(2))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the model holds an object that cannot be copied, or converted
            continue
        if (second - logits)[is_live].std() <= COPY_TOLERANCE * logit_std and second.equal(third):
            return copy
    return None


def _normalize_gradient(gradient: Tensor) -> Tensor:
    finite = gradient.nan_to_num(0, 0, 0)
    return finite / (finite.abs().max() + DIVISION_EPSILON)


def _is_singular(gradient: Tensor, image: Tensor) -> bool:
    at_bounds = (gradient[image == bound] for bound in (0, 1))
    is_zero_at_bound = gradient.any() and any(len(g) and not g.any() for g in at_bounds)
    return bool(is_zero_at_bound or not gradient.isfinite().all())
