"""Testing whether an image's logits are random, or depend on its batch or on earlier calls."""

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.engine.model.outputs import compute_logit_scale
from cw_core.engine.model.random_state import run_seeded
from cw_core.engine.model.wrapper import ModelWrapper
from cw_core.engine.problem import get_relative_tolerance
from cw_core.errors import InputError

STOCHASTICITY_SAMPLE_COUNT = 32  # to test whether a model that uses an RNG has random outputs
SETTLED_CALL_COUNT = 16  # equal outputs in a row, which a random model would not give


@torch.no_grad()
def check_consistency(wrapper: ModelWrapper, image: Tensor, logits: Tensor) -> bool:
    """Return whether the model is stochastic. Raise if it depends on its batch or its history.

    Args:
        image: 1×C×H×W.
        logits: those of `image`.
    """
    magnitude, _ = compute_logit_scale(logits.nan_to_num(0, 0, 0))
    tolerance = get_relative_tolerance(wrapper.machine_epsilon) * magnitude

    def is_different(a: Tensor, b: Tensor) -> bool:
        return bool(((a - b).abs() > tolerance).any())

    def run_first(images: Tensor, seed: int = 0) -> Tensor:
        return run_seeded(wrapper.rng_sources, wrapper, images, seed)[:1]

    # Batches of one shape get the same random numbers and the same kernels.
    beside_itself = run_first(torch.cat([image, image]))
    beside_another = run_first(torch.cat([image, image.flip(2, 3) / 4]))
    repeat_count = size_policy.DETERMINISM_CHECK_COUNT.select(image.shape)
    if any(is_different(run_first(image), logits) for _ in range(repeat_count)):
        # A generator that the model owns keeps varying, but the memory of other images fades.
        outputs = [run_first(image) for _ in range(2 * SETTLED_CALL_COUNT)][SETTLED_CALL_COUNT:]
        if any(is_different(output, outputs[0]) for output in outputs):
            return True
        raise InputError(
            "model keeps state outside its attributes, so an image's logits depend on earlier "
            "calls, and no result would be reproducible. Reset that state at the start of forward."
        )
    if is_different(beside_itself, beside_another):
        if is_different(beside_itself, run_first(torch.cat([image, image]))):
            return True  # it owns a generator, which has little effect on most samples
        raise InputError(
            "model gives an image logits that depend on the other images in its batch, as "
            "BatchNorm with track_running_stats=False does, so no result would hold in another "
            "batch. Use stored statistics, or have forward process one image at a time."
        )
    seeds = range(1, STOCHASTICITY_SAMPLE_COUNT + 1) if wrapper.rng_sources else ()
    return any(is_different(run_first(image, seed), logits) for seed in seeds)
