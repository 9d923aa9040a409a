"""Find the smallest c at which the paper's solver succeeds when it starts from x.

That c is larger than the c at the fast solver's solution, which only has to hold x′ on the decision
boundary. Near x the gradient can be weaker, so gradient descent stalls there.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn

from cw_core.attacks.api import attack

# Success is not monotonic in c near the threshold, so this many larger values must also succeed.
CONFIRMATION_COUNT = 2


def find_minimum_c(
    model: nn.Module, image: Tensor, c_values: Sequence[float], **settings: Any
) -> float:
    """Return the smallest of `c_values` that succeeds, or infinity if the largest fails.

    Args:
        model: the model to attack.
        image: 1×C×H×W.
        c_values: the candidates, in ascending order. A binary search runs a full attack at some.
        settings: further keyword arguments of `attack`.
    """
    value_count = len(c_values)

    @cache
    def is_successful(index: int) -> bool:
        c = c_values[min(index, value_count - 1)]
        return bool(attack(model, image, c=c, **settings).success)

    start = bisect_left(range(value_count), True, key=is_successful)
    for index in range(start, value_count):
        if all(map(is_successful, range(index, index + CONFIRMATION_COUNT + 1))):
            return c_values[index]
    return float("inf")
