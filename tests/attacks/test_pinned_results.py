"""Seeded results of every solver and baseline may change only together with `SOLVER_VERSION`.

After an intended change, raise the version and run `python -m tests.attacks.test_pinned_results`.
"""

import hashlib
import json
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from cw_core import Paper, attack, defend, load_model, load_samples, robustness
from cw_core.attacks.api import SOLVER_VERSION
from cw_core.baselines import BASELINES, baseline
from cw_core.experiments.comparison import COMPARED_BASELINES

PINNED_FILE = Path(__file__).with_name("pinned_results.json")
# Another processor rounds differently, and a descent amplifies that. L0 counts few pixels.
RELATIVE_TOLERANCE = {"l2": 0.05, "linf": 0.05, "l0": 0.25}
SHORT_PAPER = Paper(steps=25, learning_rate=0.2, first_c=1, searches=3, least_share=0.5)
load_cached_model = cache(load_model)


def run_attack(model_name, image_count, *defences, **options):
    model = load_cached_model(model_name)
    images = load_samples(model_name)[0][1 : 1 + image_count]
    return attack(defend(model, *defences) if defences else model, images, 3, **options)


def run_baseline(name):
    targets = 3 if BASELINES[name].supports_targets else None
    return baseline(name, load_cached_model("mnist"), load_samples("mnist")[0][:2], targets)


def run_robustness(norm):
    images, labels = load_samples("mnist")
    return robustness(load_cached_model("mnist"), images[:2], labels[:2], norm)


CASES = {
    **{f"fast {n}": partial(run_attack, "mnist", 4, norm=n) for n in RELATIVE_TOLERANCE},
    **{f"cifar10 {n}": partial(run_attack, "cifar10", 2, norm=n, steps=60) for n in ("l2", "l0")},
    **{
        f"paper {norm}": partial(run_attack, "mnist", 2, norm=norm, solver=SHORT_PAPER)
        for norm in RELATIVE_TOLERANCE
    },
    "fixed c": partial(run_attack, "mnist", 2, c=2.0),
    "restarts": partial(run_attack, "mnist-robust", 2, norm="linf", steps=200),
    "BPDA": partial(run_attack, "mnist", 2, "bits:5", steps=40),
    "EOT": partial(run_attack, "mnist", 2, "noise:0.02", steps=20),
    "robustness": partial(run_robustness, "l2"),
    **{name: partial(run_baseline, name) for name in COMPARED_BASELINES},
}


def hash_platform():
    """Return a digest of all that determines floating-point results."""
    platform = torch.__version__, torch.backends.cpu.get_cpu_capability()
    capabilities = sorted(torch.cpu.get_capabilities().items())
    return hashlib.sha256(repr((platform, capabilities)).encode()).hexdigest()[:16]


def measure_case(name):
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CW_DEVICE", "cpu")
        result = CASES[name]()
    return {
        "norm": result.norm,
        "success_count": int(result.distance.isfinite().sum()),
        "distance_sum": float(result.distance.nansum()),
        "digest": hashlib.sha256(result.adversarial.numpy().tobytes()).hexdigest()[:16],
    }


@pytest.mark.parametrize("name", CASES)
def test_results_change_only_with_the_solver_version(name):
    pinned = json.loads(PINNED_FILE.read_text())
    assert pinned["solver_version"] == SOLVER_VERSION, __doc__
    actual, expected = measure_case(name), pinned["cases"][name]
    assert actual["success_count"] == expected["success_count"], __doc__
    tolerance = RELATIVE_TOLERANCE[expected["norm"]]
    assert actual["distance_sum"] == pytest.approx(expected["distance_sum"], rel=tolerance), __doc__
    if pinned["platform"] == hash_platform():
        assert actual["digest"] == expected["digest"], __doc__


def write_pinned_results():
    old = json.loads(PINNED_FILE.read_text())
    cases = {name: measure_case(name) for name in CASES}
    new = {"solver_version": SOLVER_VERSION, "platform": hash_platform(), "cases": cases}
    changed = [name for name in cases if old["cases"].get(name, cases[name]) != cases[name]]
    if changed and all(old[key] == new[key] for key in ("solver_version", "platform")):
        raise SystemExit(f"The results of {changed} changed: raise SOLVER_VERSION first.")
    PINNED_FILE.write_text(json.dumps(new, indent=2) + "\n")


if __name__ == "__main__":
    write_pinned_results()
