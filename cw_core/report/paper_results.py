"""Reference values from Carlini and Wagner's paper (arXiv 1608.04644v2)."""

from typing import NamedTuple

from cw_core.engine.result import Result

type _TableEntry = float | tuple[float | None, float]  # a distance, or that and a success rate


class ReferenceValue(NamedTuple):
    """One cell of a table in the paper."""

    distance: float | None  # the mean over successes, or None if there were none
    success_rate: float = 1.0


def _parse_entry(entry: _TableEntry) -> ReferenceValue:
    return ReferenceValue(*entry) if isinstance(entry, tuple) else ReferenceValue(entry)


def _map_cases(*entries: _TableEntry) -> dict[str, ReferenceValue]:
    return dict(zip(("best", "average", "worst"), map(_parse_entry, entries), strict=False))


def _map_boxes(*entries: _TableEntry) -> dict[str, ReferenceValue]:
    return dict(zip(("tanh", "clipped", "projected"), map(_parse_entry, entries), strict=True))


# Tables IV, V and VI, by model, then by attack and norm. On ImageNet the three cases are
# untargeted, a random target and the least likely class. DeepFool has only the best case.
DISTANCES: dict[str, dict[tuple[str, str], dict[str, ReferenceValue]]] = {
    "mnist": {
        ("C&W", "l0"): _map_cases(8.5, 16, 33),
        ("JSMA-Z", "l0"): _map_cases(20, 56, (180, 0.98)),
        ("JSMA-F", "l0"): _map_cases(17, 45, 100),
        ("C&W", "l2"): _map_cases(1.36, 1.76, 2.60),
        ("DeepFool", "l2"): _map_cases(2.11),
        ("C&W", "linf"): _map_cases(0.13, 0.16, 0.23),
        ("FGS", "linf"): _map_cases(0.22, (0.26, 0.42), (None, 0)),
        ("IGS", "linf"): _map_cases(0.14, 0.19, 0.26),
    },
    "cifar10": {
        ("C&W", "l0"): _map_cases(5.9, 13, 24),
        ("JSMA-Z", "l0"): _map_cases(20, 58, 150),
        ("JSMA-F", "l0"): _map_cases(25, 110, 240),
        ("C&W", "l2"): _map_cases(0.17, 0.33, 0.51),
        ("DeepFool", "l2"): _map_cases(0.85),
        ("C&W", "linf"): _map_cases(0.0092, 0.013, 0.019),
        ("FGS", "linf"): _map_cases((0.015, 0.99), (0.029, 0.51), (0.34, 0.01)),
        ("IGS", "linf"): _map_cases(0.0078, 0.014, 0.023),
    },
    "imagenet-inception": {
        ("C&W", "l0"): _map_cases(48, 410, 5200),
        ("C&W", "l2"): _map_cases(0.32, 0.96, 2.22),
        ("DeepFool", "l2"): _map_cases(0.91),
        ("C&W", "linf"): _map_cases(0.004, 0.006, 0.01),
        ("FGS", "linf"): _map_cases(0.004, (0.064, 0.02), (None, 0)),
        ("IGS", "linf"): _map_cases(0.004, (0.01, 0.99), (0.03, 0.98)),
    },
    "mnist-distilled-100": {
        ("C&W", "l0"): _map_cases(10, 19, 36),
        ("C&W", "l2"): _map_cases(1.7, 2.2, 2.9),
        ("C&W", "linf"): _map_cases(0.14, 0.18, 0.25),
    },
    "cifar10-distilled-100": {
        ("C&W", "l0"): _map_cases(7.4, 15, 29),
        ("C&W", "l2"): _map_cases(0.36, 0.60, 0.92),
        ("C&W", "linf"): _map_cases(0.002, 0.023, 0.038),  # the first is probably a misprint
    },
}

# Table III, on MNIST, by objective and box constraint. These appear to be squared distances.
TABLE_III = {
    "f1": _map_boxes(4.35, 5.21, 4.11),
    "f2": _map_boxes((3.22, 0.44), (8.99, 0.63), (15.06, 0.74)),
    "f3": _map_boxes((3.47, 0.44), (9.55, 0.63), (15.84, 0.74)),
    "f4": _map_boxes((4.03, 0.55), (7.49, 0.71), (7.60, 0.71)),
    "f5": _map_boxes(3.58, 4.20, 3.47),
    "f6": _map_boxes(3.47, 4.11, 3.41),
    "f7": _map_boxes(3.53, 4.14, 3.43),
}

# Estimated from Fig. 2 (MNIST, L2). The distances appear to be squared.
SUCCESS_BY_C = {0.1: 0.02, 0.3: 0.53, 1: 0.94, 1.6: 1.0}
SQUARED_DISTANCE_BY_C = {0.3: 3.3, 1: 4.6, 10: 7.3, 89: 10.9}

# On MNIST: the baseline's success rate by distillation temperature, and C&W's range of L2 distance.
BASELINE_SUCCESS_BY_TEMPERATURE: dict[float, float] = {1: 0.91, 5: 0.24, 100: 0.005}
DISTANCE_RANGE_OVER_TEMPERATURES = (1.8, 2.7)

# Estimated from Figs. 9 and 10: transfer rates between two MNIST models, each trained on half of
# the data. The source and victim names are those of our equivalent models.
TRANSFER_SOURCE = "mnist-half-a"
TRANSFER_KAPPAS = (0, 9, 19, 29, 39)
TRANSFER = {
    ("mnist-half-b", "targeted"): (0.03, 0.43, 0.85, 0.93, 0.94),
    ("mnist-half-b", "untargeted"): (0.03, 0.49, 0.89, 1.0, 1.0),
    ("mnist-half-b-distilled-100", "targeted"): (0.0, 0.12, 0.44, 0.69, 0.90),
    ("mnist-half-b-distilled-100", "untargeted"): (0.0, 0.12, 0.47, 0.72, 0.93),
}


def get_reference(model_name: str, attack_name: str, norm: str, case: str) -> ReferenceValue | None:
    """Return the entry of `DISTANCES`, or None. `case` is "best", "average" or "worst"."""
    return DISTANCES.get(model_name, {}).get((attack_name, norm), {}).get(case)


def find_case(model_name: str, target_name: str) -> str | None:
    """Return the case of `DISTANCES` that chooses its targets as `target_name` does, if any.

    An untargeted attack solves the same problem as the best case, which takes the easiest target.
    """
    if target_name == "least-likely" and model_name.startswith("imagenet"):
        return "worst"
    return {"none": "best", "random": "average"}.get(target_name)


def get_comparable_reference(
    model_name: str, attack_name: str, result: Result, case: str | None
) -> ReferenceValue | None:
    """Return the reference value for `result`, or None if `case` is None or κ > 0."""
    if case is None or result.kappa.any():
        return None
    return get_reference(model_name, attack_name, result.norm, case)
