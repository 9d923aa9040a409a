"""The reduced budget with which `attack` runs the paper's solver at a fixed c."""

from torch import Tensor

from cw_core import size_policy
from cw_core.attacks.paper.settings import Paper
from cw_core.engine.problem import Norm

# The typical number of descents in one attack, for progress and time estimates.
FIXED_C_DESCENT_COUNTS: dict[Norm, int] = {"l2": 1, "linf": 4, "l0": 5}


def create_fixed_c_settings(images: Tensor) -> Paper:
    """Return settings with fewer steps and L0 rounds than the paper's, for N×C×H×W `images`.

    The learning rate gives an Adam step an L2 norm of about 1 at any image size. The box is
    enforced by projection, since tanh takes a hundred steps to move a black pixel.
    """
    step_norm = size_policy.FIXED_C_STEP_NORM.select(images.shape)
    return Paper(
        steps=size_policy.FIXED_C_STEP_COUNT.select(images.shape),
        learning_rate=min(0.04, step_norm / images[0].numel() ** 0.5),
        box="projected",
        patience=25,
        least_share=0.15,
    )


def estimate_fixed_c_steps(norm: Norm, images: Tensor) -> int:
    """Return the typical total step count of one attack at a fixed c."""
    return create_fixed_c_settings(images).steps * FIXED_C_DESCENT_COUNTS[norm]
