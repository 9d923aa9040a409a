"""Compare `robustness` with an expert's adaptive attack and AutoAttack, behind gradient masking."""

import argparse
import sys
import time

import torch
from torch import Tensor
lazy from pyautoattack import AutoAttack

from benchmarks.masked_models import MaskedModel, build_masked_models
from benchmarks.measurement import print_table
from cw_core import load_samples, robustness
from cw_core.display.quantities import format_duration, format_number, format_percent

STEP_COUNT, TARGET_COUNT = 60, 3


def run_adaptive_attack(case: MaskedModel, images: Tensor, labels: Tensor) -> float:
    """Return the accuracy under PGD on the expert's surrogate, trying each iterate on the model.

    It runs once against each of the likeliest wrong classes.
    """

    def is_correct(candidates: Tensor) -> Tensor:
        with torch.no_grad():
            return case.model(candidates).argmax(1) == labels  # type: ignore[no-any-return]

    is_robust = is_correct(images)
    other_logits = case.expert_surrogate(images).scatter(1, labels[:, None], -torch.inf)
    for targets in other_logits.topk(TARGET_COUNT).indices.split(1, 1):
        adversarial, momentum = images, torch.zeros_like(images)
        for step in range(STEP_COUNT):
            logits = case.expert_surrogate(leaf := adversarial.detach().requires_grad_())
            margin = logits.gather(1, targets) - logits.gather(1, labels[:, None])
            momentum = momentum / 2 + torch.autograd.grad(margin.sum(), leaf)[0]
            step_size = case.epsilon * (1 - step / STEP_COUNT) ** 2
            delta = leaf.detach() + step_size * momentum.sign() - images
            adversarial = (images + delta.clamp(-case.epsilon, case.epsilon)).clamp(0, 1)
            is_robust &= is_correct(adversarial)
    return float(is_robust.float().mean())


def run_autoattack(case: MaskedModel, images: Tensor, labels: Tensor) -> str:
    """Return the accuracy that the full suite leaves, or the name of the error that it raises."""
    try:
        suite = AutoAttack(case.model, norm="Linf", eps=case.epsilon, seed=0)
        adversarial, _ = suite.run_standard_evaluation(images, labels)
    except RuntimeError:
        return "raises"
    return format_percent(float((case.model(adversarial).argmax(1) == labels).float().mean()))


def compare_attacks(name: str, case: MaskedModel, image_count: int) -> dict[str, str]:
    images, labels = (part[:image_count] for part in load_samples(case.dataset))
    start_time = time.perf_counter()
    result = robustness(case.model, images, labels)
    seconds = time.perf_counter() - start_time
    return {
        "defence": name,
        "data, ε": f"{case.dataset}, {format_number(case.epsilon)}",
        "clean": format_percent(result.accuracy(0)),
        "ours": format_percent(result.accuracy(case.epsilon)),
        "expert": format_percent(run_adaptive_attack(case, images, labels)),
        "`broken`": str(int(result.broken.sum())),
        "our time": format_duration(seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the defences' names; default: all")
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--autoattack", action="store_true", help="also run its full suite")
    options = parser.parse_args()
    rows = []
    for name, construct in build_masked_models().items():
        if options.names and not any(part in name for part in options.names):
            continue
        rows.append(compare_attacks(name, case := construct(), options.images))
        if options.autoattack:
            images, labels = (part[: options.images] for part in load_samples(case.dataset))
            rows[-1]["AutoAttack"] = run_autoattack(case, images, labels)
        print(*rows[-1].values(), sep=" | ", file=sys.stderr)  # progress: the whole table is slow
    print_table("Robust accuracy behind gradient masking", rows)


if __name__ == "__main__":
    main()
