"""Run the paper's L0 attack with descents that are short enough to watch live."""

from collections.abc import Sequence

from cw_core.attacks.paper.settings import Paper
from cw_core.size_policy import BySize

TYPICAL_DESCENT_COUNT = 50  # for time estimates: one for each round, and for each doubling of c
# Most steps follow the last success, while c doubles 31 times, so each descent must be short.
# The box is enforced by projection, since tanh takes a hundred steps to move a black pixel.
_ELIMINATION_CONFIGS = BySize(
    small=Paper(steps=30, learning_rate=0.1, box="projected", least_share=0.15),
    medium=Paper(steps=10, learning_rate=0.1, box="projected", least_share=0.2),
    large=Paper(steps=4, learning_rate=0.05, box="projected", least_share=0.35),
)


def get_elimination_config(image_shape: Sequence[int]) -> Paper:
    """Return solver settings under which elimination takes about 15 to 30 rounds."""
    return _ELIMINATION_CONFIGS.select(image_shape)
