"""The paper solver's hyperparameters."""

import math
from dataclasses import dataclass
from numbers import Real

from cw_core.attacks.paper.boxes import BOXES
from cw_core.attacks.paper.objectives import OBJECTIVES
from cw_core.attacks.paper.optimisers import OPTIMISERS
from cw_core.engine.validation import validate_integer
from cw_core.errors import InputError


@dataclass(frozen=True)
class Paper:
    """Settings for the paper's solver. The defaults are those of the authors' code.

    Args:
        steps: the maximum number of steps in one descent.
        learning_rate: the optimiser's step size. The L∞ attack halves it.
        objective: "f1" to "f7".
        box: the box constraint: "tanh", "clipped" or "projected".
        optimiser: "adam", "momentum" or "plain".
        first_c: L2 only. The initial constant of the binary search on c.
        searches: L2 only. The number of binary search steps.
        restarts: L2 only. The number of additional runs from a random starting point.
        patience: L2 only. If positive, a descent stops after this many steps without a lower loss.
        least_share: L0 only. The minimum fraction of the allowed pixels to freeze in each round.
    """

    steps: int = 1000
    learning_rate: float = 0.01
    objective: str = "f6"
    box: str = "tanh"
    optimiser: str = "adam"
    first_c: float = 1e-3
    searches: int = 9
    restarts: int = 0
    patience: int = 0
    least_share: float = 0.0

    def __post_init__(self) -> None:
        options = {"objective": [*OBJECTIVES], "box": [*BOXES], "optimiser": [*OPTIMISERS]}
        for name, choices in options.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")
        for name, minimum in {"steps": 1, "searches": 1, "restarts": 0, "patience": 0}.items():
            validate_integer(name, getattr(self, name), minimum)
        for name in ("learning_rate", "first_c"):
            if not (isinstance(value := getattr(self, name), Real) and 0 < float(value) < math.inf):
                raise InputError(f"{name} must be a finite positive number, got {value!r}.")
        if not (isinstance(value := self.least_share, Real) and 0 <= float(value) < 1):
            raise InputError(f"least_share must be a number in [0, 1), got {value!r}.")
