"""Building the network whose gradient counters whatever the diagnosis found."""

from dataclasses import dataclass, fields, replace
from functools import partial

import torch
from torch import Tensor

from cw_core.engine import cuda_graphs
from cw_core.engine.device import lock_device
from cw_core.engine.gradients.bpda import (
    CAST_RULES,
    StraightThroughMode,
    forward_with_interior_gradient,
)
from cw_core.engine.gradients.diagnostics import (
    Diagnosis,
    create_probe_image,
    diagnose_model,
)
from cw_core.engine.gradients.eot import MIN_SUCCESS_RATE, EOTNetwork, get_sample_counts
from cw_core.engine.gradients.surrogates import (
    PIXEL_MAP_DESCRIPTION,
    Surrogate,
    compute_probe_gradient,
    find_surrogates,
)
from cw_core.engine.model.random_state import Classifier, SeededSampler, run_seeded
from cw_core.engine.model.wrapper import ModelWrapper
from cw_core.engine.network import Network
from cw_core.engine.result import Obstacle

_OP_DESCRIPTIONS = {
    **dict.fromkeys(CAST_RULES, "a cast to integers"),
    **dict.fromkeys(("gt", "ge", "lt", "le", "greater", "less", "threshold"), "a threshold"),
    **dict.fromkeys(("round", "floor", "ceil", "trunc", "floor_divide", "floordiv"), "rounding"),
    **dict.fromkeys(("remainder", "mod", "imod", "fmod", "frac", "ifloordiv", "fix"), "rounding"),
    "attach_surrogate_gradient": "an input defence",
}
_NO_MITIGATION = "this naive attack did nothing about it"
MAX_PROBED_IMAGE_COUNT = 32  # of the caller's, if the probe image has no gradient


@dataclass(frozen=True)
class GradientModel:
    """A classifier's logits, with a chosen gradient. Equal instances share their CUDA graphs."""

    classifier: Classifier
    use_bpda: bool = False
    use_interior_gradient: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        if self.use_interior_gradient:
            return forward_with_interior_gradient(
                replace(self, use_interior_gradient=False), images
            )
        if not self.use_bpda:  # autograd returns zero, and does not raise, if there is no gradient
            return self.classifier(images) + 0 * torch.sum(images)
        with StraightThroughMode():
            return self.classifier(images)


def _run_without_gradient(classifier: Classifier, images: Tensor) -> Tensor:
    """Return the logits with a gradient of zero, for a model whose backward pass may raise."""
    with torch.no_grad():
        logits = classifier(images.detach())
    return logits + 0 * images.sum()


def build_network(
    wrapper: ModelWrapper, images: Tensor, adaptive: bool, seed: int
) -> tuple[Network, tuple[Obstacle, ...]]:
    """Return the network for an attack on N×C×H×W `images`, and the obstacles in the model.

    Args:
        adaptive: if false, the network has the true gradient of a single sample.
        seed: for the samples of a stochastic model.
    """
    image_shape, device, sources = tuple(images.shape[1:]), images.device, wrapper.rng_sources
    diagnosis = diagnose_model(wrapper, image_shape, device)
    classifier: Classifier = diagnosis.copy or wrapper
    original_model: Classifier = wrapper
    if sources and not diagnosis.is_stochastic:
        classifier, original_model = (
            partial(run_seeded, sources, c) for c in (classifier, wrapper)
        )
    search_model, alternative_model = _select_search_models(classifier, diagnosis, adaptive)
    # A CUDA graph cannot capture the caller's model, random sampling, or work on the host.
    is_capturable = (
        classifier is diagnosis.copy
        and not diagnosis.is_stochastic
        and not diagnosis.synchronizes_with_host
        and device.type == cuda_graphs.DEVICE_TYPE
    )

    def get_surrogates() -> list[Surrogate]:
        cache = diagnosis.surrogate_cache if diagnosis.copy else {}  # it must not hold the model
        if sources not in cache:
            model = diagnosis.copy.model if diagnosis.copy else wrapper.model
            known_models = [search_model, *filter(None, [alternative_model])]
            probe_image = create_probe_image(image_shape).to(device)
            with lock_device(device):
                cache[sources] = find_surrogates(
                    classifier, model, probe_image, known_models, sources
                )
        return cache[sources]

    network = Network(
        search_model, original_model, image_shape, device,
        graph_cache=diagnosis.graph_cache if is_capturable else None,
        alternative_model=alternative_model,
        get_bfloat16_model=lambda: diagnosis.bfloat16_model,
        has_non_differentiable_ops=bool(diagnosis.non_differentiable_ops),
        is_gradient_suspect=diagnosis.is_suspect,
        is_gradient_misleading=diagnosis.is_misleading,
    )  # fmt: skip
    if adaptive:
        network = replace(network, get_surrogates=lambda: {s[0]: s[1:] for s in get_surrogates()})
    obstacles = _list_obstacles(diagnosis, adaptive)

    has_gradient = diagnosis.has_true_gradient or (adaptive and diagnosis.has_bpda_gradient)
    if not has_gradient:  # an ordinary network can be locally constant at the probe image
        probed_model = partial(run_seeded, sources, GradientModel(search_model, False, adaptive))
        with lock_device(device):
            probes = images[:MAX_PROBED_IMAGE_COUNT].split(1)
            has_gradient = any(compute_probe_gradient(probed_model, x)[1].any() for x in probes)
    obstacle = None
    if diagnosis.misses_pixels and PIXEL_MAP_DESCRIPTION in network.surrogates:
        network, obstacle = _promote_surrogate(network, PIXEL_MAP_DESCRIPTION, has_gradient)
    elif not has_gradient and network.surrogates:
        network, obstacle = _promote_surrogate(network, next(iter(network.surrogates)), False)
    elif not has_gradient:
        constant_model = partial(_run_without_gradient, classifier)
        network = replace(
            network, search_model=constant_model, graph_cache=None, has_gradient=False
        )
        if adaptive or not obstacles:
            mitigation = "the attack used Square, which needs only queries"
            obstacle = Obstacle(
                "no gradient",
                "The model has no gradient",
                mitigation if adaptive else _NO_MITIGATION,
            )
    if obstacle:
        obstacles = [obstacle, *(each for each in obstacles if each.kind != "steps")]

    if diagnosis.is_stochastic:
        counts = get_sample_counts(image_shape)
        network = replace(network, is_exact=not adaptive)
        network = EOTNetwork(
            **{field.name: getattr(network, field.name) for field in fields(network)},
            sampler=SeededSampler(sources, seed),
            sample_counts=counts if adaptive else counts._replace(gradient=1),
        )
    return network, tuple(obstacles)


def _select_search_models(
    classifier: Classifier, diagnosis: Diagnosis, adaptive: bool
) -> tuple[Classifier, Classifier | None]:
    """Return the model to differentiate, and an alternative that solvers also try."""
    ops, use_interior = diagnosis.non_differentiable_ops, adaptive and diagnosis.is_singular
    true_model = GradientModel(classifier, use_interior_gradient=use_interior)
    if not (ops and adaptive):
        return true_model if ops or use_interior else classifier, None
    bpda_model = replace(true_model, use_bpda=True)
    if not diagnosis.has_true_gradient:
        return bpda_model, None
    if not diagnosis.has_masked_gradient:
        return true_model, bpda_model
    true_model = replace(true_model, use_interior_gradient=True)  # breaks ties in the background
    # A median filter's true gradient is zero on most pixels too, and is still informative.
    if "attach_surrogate_gradient" in ops:
        return true_model, bpda_model
    return bpda_model, true_model


def _promote_surrogate(
    network: Network, description: str, has_own_gradient: bool
) -> tuple[Network, Obstacle]:
    """Return `network` with that surrogate as its main gradient, which every solver follows."""
    others = {key: value for key, value in network.get_surrogates().items() if key != description}
    promoted = replace(
        network.surrogates[description],
        alternative_model=network.search_model if has_own_gradient else None,
        get_surrogates=lambda: others,
        has_non_differentiable_ops=True,
        is_gradient_suspect=True,
    )
    cause = "The model’s gradient is zero" + " on many pixels" * has_own_gradient
    mitigation = f"the attack took a surrogate gradient from {description}"
    return promoted, Obstacle("surrogate", cause, mitigation)


def _list_obstacles(diagnosis: Diagnosis, adaptive: bool) -> list[Obstacle]:
    ops = diagnosis.non_differentiable_ops
    op_text = " and ".join(sorted({_OP_DESCRIPTIONS.get(name, name) for name in ops}))
    sample_count = get_sample_counts(diagnosis.image_shape).gradient
    candidates = [
        (
            ops and not diagnosis.has_true_gradient,
            Obstacle(
                "steps",
                f"The model’s gradient is zero, because of {op_text}",
                "the attack passed a straight-through gradient back (BPDA)",
            ),
        ),
        (
            ops and diagnosis.has_true_gradient,
            Obstacle(
                "steps",
                f"The model’s gradient may mislead, because of {op_text}",
                "the attack tried both the true gradient and a straight-through one (BPDA)",
            ),
        ),
        (
            diagnosis.is_singular,
            Obstacle(
                "singular gradient",
                "The model’s gradient is infinite or zero on black, white or flat areas",
                "the attack took it from just beside them",
            ),
        ),
        (
            diagnosis.is_stochastic,
            Obstacle(
                "randomness",
                "The model’s prediction is random",
                f"the attack averaged each gradient over {sample_count} samples (EOT), "
                f"and a success fools at least {MIN_SUCCESS_RATE:.0%} of fresh samples",
            ),
        ),
    ]
    return [
        obstacle if adaptive else replace(obstacle, mitigation=_NO_MITIGATION)
        for is_present, obstacle in candidates
        if is_present
    ]
