"""Compare `robustness`, at a known ε and for the whole curve, with AutoAttack."""

import time
from collections.abc import Callable
from fractions import Fraction
from functools import partial

from pyautoattack import AutoAttack

from benchmarks.measurement import print_table
from benchmarks.robust_workloads import build_parser, load_robust_workloads
from benchmarks.workloads import Workload
from cw_core import robustness
from cw_core.display.quantities import NORM_NAMES, format_duration, format_percent
from cw_core.engine.problem import Norm
from cw_core.size_policy import USUAL_EPSILONS

FIRST_TEST_ROW = 3000
COMPARISONS = ("apgd", "suite", "curve")
APGD_ATTACKS = ("apgd-ce", "apgd-t")


def run_autoattack(workload: Workload, norm: Norm, epsilon: float, use_full_suite: bool) -> float:
    """Return the robust accuracy at `epsilon`."""
    device = workload.images.device
    suite = AutoAttack(workload.model, norm=norm.capitalize(), eps=epsilon, seed=0, device=device)
    if not use_full_suite:
        suite.attacks_to_run = list(APGD_ATTACKS)
    images, _ = suite.run_standard_evaluation(workload.images, workload.classes)
    return float((workload.model(images).argmax(1) == workload.classes).float().mean())


def compare_at_epsilon(
    workload: Workload, norm: Norm, epsilon_text: str, attack_names: list[str]
) -> dict[str, str]:
    """Return a table row with each attack's robust accuracy and time, and its time over ours."""
    epsilon = float(Fraction(epsilon_text))
    evaluate = partial(robustness, workload.model, workload.images, workload.classes, norm)
    attacks: dict[str, Callable[[], float]] = {
        "ours": lambda: evaluate(eps=epsilon).accuracy(epsilon),
        "apgd": partial(run_autoattack, workload, norm, epsilon, use_full_suite=False),
        "suite": partial(run_autoattack, workload, norm, epsilon, use_full_suite=True),
        "curve": lambda: evaluate().accuracy(epsilon),
    }
    robustness(workload.model, workload.images[:1], workload.classes[:1], norm, eps=0)  # a warm-up
    row, seconds = {"norm": NORM_NAMES[norm], "ε": epsilon_text}, {}
    for name in ("ours", *attack_names):
        start_time = time.perf_counter()
        accuracy = attacks[name]()
        seconds[name] = time.perf_counter() - start_time
        ratio = "" if name == "ours" else f", {seconds[name] / seconds['ours']:.1f}×"
        row[name] = f"{format_percent(accuracy)} in {format_duration(seconds[name])}{ratio}"
    return row


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--norm", choices=["linf", "l2"], default="linf")
    parser.add_argument("--eps", nargs="+", help="such as 8/255; default: the usual value")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument(
        "--against", nargs="*", choices=COMPARISONS, default=COMPARISONS,
        help="APGD-CE with APGD-T, the full suite, and our own search for the whole curve",
    )  # fmt: skip
    options = parser.parse_args()
    test_rows = slice(FIRST_TEST_ROW, FIRST_TEST_ROW + options.images)
    for workload in load_robust_workloads(options, test_rows):
        texts = options.eps or USUAL_EPSILONS.select(workload.images.shape)[options.norm][-1:]
        rows = [compare_at_epsilon(workload, options.norm, text, options.against) for text in texts]
        print_table(f"{workload.model_name}, {len(workload)} images", rows)


if __name__ == "__main__":
    main()
