"""The three optimisers that the paper compares (Section V-B).

At step n, with gradient g:

    m ← β₁·m + (1 − β₁)·g
    v ← β₂·v + (1 − β₂)·g²
    w ← w − learning_rate·direction(g, m, v, n)
"""

from collections.abc import Callable

from torch import Tensor

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8

# direction(g, m, v, n)
OPTIMISERS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "adam": lambda g, m, v, n: (m / (1 - BETA_1**n)) / ((v / (1 - BETA_2**n)).sqrt() + EPSILON),
    "momentum": lambda g, m, v, n: m / (1 - BETA_1),
    "plain": lambda g, m, v, n: g,
}


def update_moments(g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next m and v, the exponential moving averages of g and g²."""
    return m.lerp(g, 1 - BETA_1), v.lerp(g**2, 1 - BETA_2)
