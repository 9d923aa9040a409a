"""The seven objectives f (Section V-A). Each decreases as an image approaches its target t.

    Z       the logits, N×classes
    F       softmax(Z)
    m(V)    max{Vᵢ : i ≠ t} − Vₜ
    (e)⁺    max(e, 0)

The confidence κ is subtracted from Zₜ, which turns f6 into Section VI-A's max(m(Z), −κ) plus a
constant. `problem.target_margin` is κ plus a small tolerance. The functions below are named
for the terms of the formulas.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import softplus

from cw_core.engine.problem import Problem

LOG_2 = math.log(2)


def m_of_Z(problem: Problem, Z: Tensor) -> Tensor:
    return problem.target_margin - problem.compute_margin(Z)


def log_F(problem: Problem, Z: Tensor) -> Tensor:
    return (Z - problem.target_margin * problem.class_one_hot).log_softmax(1)


def m_of_F(problem: Problem, Z: Tensor) -> Tensor:
    return -problem.compute_margin(log_F(problem, Z).exp())


def log_F_t(problem: Problem, Z: Tensor) -> Tensor:
    return problem.gather_class_logit(log_F(problem, Z))


class Objective(NamedTuple):
    formula: str
    f: Callable[[Problem, Tensor], Tensor]  # of the problem and Z; returns N×1


# f1 and f5 are misprinted in the paper. docs/algorithms.md explains the corrections.
OBJECTIVES = {
    "f1": Objective("1 + cross-entropy", lambda p, Z: 1 - log_F_t(p, Z)),
    "f2": Objective("m(F)⁺", lambda p, Z: m_of_F(p, Z).relu()),
    "f3": Objective("softplus(m(F)) − log 2", lambda p, Z: softplus(m_of_F(p, Z)) - LOG_2),
    "f4": Objective("(0.5 − Fₜ)⁺", lambda p, Z: (0.5 - log_F_t(p, Z).exp()).relu()),
    "f5": Objective("(−log 2Fₜ)⁺", lambda p, Z: (-LOG_2 - log_F_t(p, Z)).relu()),
    "f6": Objective("m(Z)⁺", lambda p, Z: m_of_Z(p, Z).relu()),  # the paper's attacks use f6
    "f7": Objective("softplus(m(Z)) − log 2", lambda p, Z: softplus(m_of_Z(p, Z)) - LOG_2),
}
UNTARGETED_OBJECTIVES = ("f6", "f7")
