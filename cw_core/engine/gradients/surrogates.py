"""Surrogate gradients, for a model whose own gradient is missing or wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cw_core.engine.gradients.surrogate_graph import PixelMap, SurrogateGraphMode
from cw_core.engine.model.outputs import call_model, compute_logit_scale
from cw_core.engine.model.random_state import Classifier, RNGSources, run_seeded, seed_rng
from cw_core.engine.model.wrapper import preserve_model_state
from cw_core.engine.network import Proxy
from cw_core.engine.problem import DIVISION_EPSILON

MIN_CORRELATION = 0.4  # between preprocessing and the `PixelMap` that replaces its gradient
PIXEL_MAP_DESCRIPTION = "a linear approximation of the preprocessing"
DUPLICATE_COSINE = 0.999  # a gradient this similar to an earlier one is not tried again


class Surrogate(NamedTuple):
    """A source of gradients, with the `search_model` and `proxy` of a `Network`."""

    description: str
    search_model: Classifier
    proxy: Proxy | None = None


@dataclass(frozen=True, eq=False)
class SurrogateGraphModel:
    """The logits of `classifier`, differentiated through a `SurrogateGraphMode`."""

    classifier: Classifier
    class_count: int
    pixel_map: PixelMap | None = None

    def __call__(self, images: Tensor) -> Tensor:
        if not images.requires_grad:
            return self.classifier(images)
        logits, mode = self.trace_pass(images)
        return mode.attach_gradient(logits) + 0 * images.sum()  # type: ignore[no-any-return]

    def trace_pass(self, images: Tensor) -> tuple[Tensor, SurrogateGraphMode]:
        mode = SurrogateGraphMode(images, self.class_count, self.pixel_map)
        with torch.no_grad(), mode:
            return self.classifier(mode.input), mode

    def compute_inner_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the model's logits, and the mean of the last differentiable logits inside it."""
        logits, mode = self.trace_pass(
            images if images.requires_grad else images.detach().requires_grad_()
        )
        inner_logits = list(mode.inner_logits.values()) or [logits + 0 * images.sum()]
        return logits, torch.stack(inner_logits).mean(0).to(logits)


@dataclass(frozen=True, eq=False)
class SubmoduleProxy:
    """Pairs the logits of `classifier` with the mean logits of `networks`, its undefended parts."""

    classifier: Classifier
    networks: tuple[nn.Module, ...]

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            logits = self.classifier(images.detach())
        outputs = [_run_submodule(network, images) for network in self.networks]
        return logits, torch.stack(outputs).mean(0) + 0 * images.sum()


def _run_submodule(network: nn.Module, images: Tensor) -> Tensor:
    weight = next(network.parameters(), images)
    with preserve_model_state(network):
        return call_model(network, images.to(weight), None).to(images)


def _find_inner_networks(module: nn.Module, image: Tensor, class_count: int) -> Iterator[nn.Module]:
    """Yield the outermost proper submodules that map `image` to differentiable logits."""
    for child in module.children():
        try:
            logits = _run_submodule(child, image.clone().requires_grad_())
            is_network = logits.shape == (1, class_count) and logits.requires_grad
        except Exception:  # most submodules do not take an image
            is_network = False
        yield from [child] if is_network else _find_inner_networks(child, image, class_count)


def estimate_pixel_map(model: SurrogateGraphModel, image: Tensor) -> PixelMap | None:
    """Return the map from which the model's preprocessing deviates least, if one comes close.

    Preprocessing may move pixels, as a flip or a permutation does. As in structured-light scanning,
    each value's source is decoded from the responses to stripe patterns in Gray code.

    Args:
        image: 1×C×H×W. Only its shape and device are used.
    """

    def preprocess(pattern: Tensor) -> Tensor:
        _, mode = model.trace_pass(pattern.view_as(image))
        return mode.preprocessed.flatten().to(image).nan_to_num(0, 0, 0)

    identity = torch.arange(image.numel(), device=image.device)
    indices = [torch.zeros_like(identity), torch.zeros_like(identity)]  # for a gain > 0, and < 0
    coordinates = torch.meshgrid(*map(torch.arange, image.shape[1:]), indexing="ij")
    for coordinate, length in zip(coordinates, image.shape[1:], strict=True):
        gray_code = (coordinate ^ coordinate >> 1).flatten().to(image.device)
        decoded = [torch.zeros_like(identity), torch.zeros_like(identity)]
        for bit in reversed(range((length - 1).bit_length())):
            pattern = 0.1 + 0.8 * (gray_code >> bit & 1).to(image)
            is_set = preprocess(pattern) > preprocess(1 - pattern)
            decoded = [
                v << 1 | (v & 1) ^ b for v, b in zip(decoded, (is_set, ~is_set), strict=True)
            ]
        pairs = zip(indices, decoded, strict=True)
        indices = [length * index + value.clamp(max=length - 1) for index, value in pairs]

    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(image.numel(), generator=generator, dtype=torch.float32).to(image)
    response, best_correlation, best_map = preprocess(noise), MIN_CORRELATION, None
    for index in (identity, *indices):
        pair = torch.stack([noise[index], response])
        if (correlation := float(pair.corrcoef()[0, 1].abs())) > best_correlation:
            variance, covariance = pair.cov()[0].tolist()
            # A later map must be clearly better, so that the identity wins a tie.
            best_correlation, best_map = correlation + 0.1, PixelMap(index, covariance / variance)
    return best_map


def compute_probe_gradient(classifier: Classifier, images: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return the logits and the gradient of their weighted sum; None and 0 if either raises."""
    leaf = images.clone().requires_grad_()
    try:
        logits = classifier(leaf)
        weights = torch.arange(1, 1 + logits.shape[1]).to(logits).sin()
        (gradient,) = torch.autograd.grad((logits * weights).sum() + 0 * leaf.sum(), leaf)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the user's code may reject a gradient, memory format or dtype in any way
        return None, torch.zeros_like(images)
    return logits.detach(), gradient


def find_surrogates(
    classifier: Classifier,
    model: nn.Module,
    image: Tensor,
    known_models: list[Classifier],
    sources: RNGSources,
) -> list[Surrogate]:
    """Return the surrogates that have a gradient at `image`, and differ from all earlier ones.

    Args:
        classifier: maps images to logits, by running `model`.
        image: 1×C×H×W.
        known_models: the gradients that solvers already use.
        sources: the generators that `model` draws from.
    """
    seeded_classifier = partial(run_seeded, sources, classifier)
    with torch.no_grad():
        class_count = seeded_classifier(image).shape[1]
    graph_model = SurrogateGraphModel(classifier, class_count)
    surrogates = [Surrogate("BPDA on the forward pass", graph_model)]
    if pixel_map := estimate_pixel_map(SurrogateGraphModel(seeded_classifier, class_count), image):
        mapped_model = SurrogateGraphModel(classifier, class_count, pixel_map)
        surrogates.append(Surrogate(PIXEL_MAP_DESCRIPTION, mapped_model))
    proxies: dict[str, Proxy] = {"the last differentiable logits": graph_model.compute_inner_logits}
    with seed_rng(sources, 0):
        networks = tuple(_find_inner_networks(model, image, class_count))
    if networks:
        proxies = {"the undefended network": SubmoduleProxy(classifier, networks)} | proxies
    surrogates += [Surrogate(text, classifier, proxy) for text, proxy in proxies.items()]

    def probe_source(search_model: Classifier, proxy: Proxy | None) -> tuple[Tensor | None, Tensor]:
        source = (lambda images: proxy(images)[1]) if proxy else search_model
        return compute_probe_gradient(partial(run_seeded, sources, source), image)

    probes = [probe_source(known_model, None) for known_model in known_models]
    distinct = []
    for surrogate in surrogates:
        logits, gradient = probe = probe_source(surrogate.search_model, surrogate.proxy)
        is_usable = logits is not None and gradient.nan_to_num(0, 0, 0).any()
        if is_usable and not any(_is_duplicate(probe, other) for other in probes):
            distinct.append(surrogate)
            probes.append(probe)
    return distinct


def _is_duplicate(a: tuple[Tensor | None, Tensor], b: tuple[Tensor | None, Tensor]) -> bool:
    """Return whether two pairs of logits and gradient would steer a solver in the same way."""
    if a[0] is None or b[0] is None:
        return False
    first, second = (g.nan_to_num(0, 0, 0).flatten().double() for _, g in (a, b))
    cosine = torch.cosine_similarity(first, second, dim=0, eps=DIVISION_EPSILON)
    _, logit_std = compute_logit_scale(b[0])
    return bool(cosine > DUPLICATE_COSINE and (a[0] - b[0]).abs().max() < 0.01 * logit_std)
