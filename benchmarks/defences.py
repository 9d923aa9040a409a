"""Compare `attack`, which is told nothing of a defence, with an adaptive attack written for it.

python -m benchmarks.defences [--images N] [mnist] [cifar10] [curve]
"""

import argparse
import math
import time
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.measurement import print_table
from benchmarks.peers import wrap_adv_lib
from benchmarks.workloads import Workload, load_workload
from cw_core import attack, defend, load_samples, robustness
from cw_core.defences import DefendedModel
from cw_core.engine.model.random_state import Classifier
from cw_core.engine.problem import quantize_to_8_bit

NOISE_DEFENCES = {"mnist": "noise:0.2", "cifar10": "noise:0.05"}  # 0.2 destroys a CIFAR-10 image
DETERMINISTIC_DEFENCES = ("bits:3", "bits:1", "jpeg:50", "median:3", "blur:1")
DDN_STEP_COUNT, EOT_DDN_STEP_COUNT, PGD_STEP_COUNT = 300, 100, 40
GRADIENT_SAMPLE_COUNT, VERIFICATION_SAMPLE_COUNT = 8, 200
MIN_OBSERVED_SUCCESS_RATE = 0.93  # as `attack` requires, so that 90% of new samples agree
EPSILONS = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3)


def sample_logits(model: nn.Module, images: Tensor) -> Tensor:
    """Return `GRADIENT_SAMPLE_COUNT`×N×classes logits of a stochastic model."""
    logits: Tensor = model(images.repeat(GRADIENT_SAMPLE_COUNT, 1, 1, 1))
    return logits.view(GRADIENT_SAMPLE_COUNT, len(images), -1)


@torch.no_grad()
def estimate_prediction_rate(
    model: nn.Module, images: Tensor, classes: Tensor, sample_count: int
) -> Tensor:
    """Return, for each image, the fraction of `sample_count` passes that predict its class."""
    matches = [model(images).argmax(1) == classes for _ in range(sample_count)]
    return torch.stack(matches).float().mean(0)


def compute_bpda_logits(model: DefendedModel, images: Tensor) -> Tensor:
    """Return the logits, with the identity as the defence's gradient (Athalye et al., 2018)."""
    return model.network(images + (model.preprocess(images.detach()) - images).detach())  # type: ignore[no-any-return]


def compute_eot_logits(model: DefendedModel, targets: Tensor, images: Tensor) -> Tensor:
    """Return the logits of the sample with the highest loss, with the mean gradient of all."""
    logits = sample_logits(model, images)
    losses = cross_entropy(
        logits.movedim(0, 2), targets[:, None].expand(-1, len(logits)), reduction="none"
    )
    worst_logits = logits[losses.argmax(1), torch.arange(len(images))]
    return logits.mean(0) + (worst_logits - logits.mean(0)).detach()


def run_adaptive_ddn(model: DefendedModel, defence: str, workload: Workload) -> Tensor:
    """Return the L2 distances of DDN (Rony et al., 2019), or ∞ where it fails.

    It uses the true gradient, EOT or BPDA, whichever suits `defence`.
    """
    x, targets, defence_name = workload.images, workload.classes, defence.partition(":")[0]
    is_stochastic = defence_name == "noise"
    surrogates: dict[str, Classifier] = {
        "median": model,
        "blur": model,
        "noise": partial(compute_eot_logits, model, targets),
    }
    surrogate = surrogates.get(defence_name, partial(compute_bpda_logits, model))
    surrogate_workload = replace(workload, model=surrogate)  # type: ignore[arg-type]
    step_count = EOT_DDN_STEP_COUNT if is_stochastic else DDN_STEP_COUNT
    delta = wrap_adv_lib("ddn", "steps")(surrogate_workload, step_count) - x
    sample_count = VERIFICATION_SAMPLE_COUNT if is_stochastic else 1
    distances = x.new_full((len(x),), math.inf)
    for exponent in range(30 if is_stochastic else 1):  # scale δ up until enough samples succeed
        if not len(rows := distances.isinf().nonzero()[:, 0]):
            break
        images = quantize_to_8_bit((x + 1.02**exponent * delta).clamp(0, 1))[rows]
        success_rate = estimate_prediction_rate(model, images, targets[rows], sample_count)
        norms = (images - x[rows]).flatten(1).norm(dim=1)
        distances[rows] = norms.where(success_rate >= MIN_OBSERVED_SUCCESS_RATE, math.inf)
    return distances


def compare_with_ddn(defence: str, workload: Workload) -> dict[str, object]:
    """Return a table row with both attacks' successes, distances and times."""
    model = defend(workload.model, defence)
    result = attack(model, workload.images, workload.classes)
    sample_count = VERIFICATION_SAMPLE_COUNT if defence.startswith("noise") else 1
    rate = estimate_prediction_rate(model, result.adversarial, workload.classes, sample_count)
    is_verified = result.success & (rate >= 0.9)
    start_time = time.perf_counter()
    ddn_distances = run_adaptive_ddn(model, defence, workload)
    is_common = result.success & ddn_distances.isfinite()
    return {
        "Network": workload.model_name,
        "Defence": defence,
        "Success": f"{int(is_verified.sum())} of {len(workload)}",
        "By hand": f"{int(ddn_distances.isfinite().sum())} of {len(workload)}",
        "L2 where both succeed": f"{result.distance[is_common].mean():.3f}",
        "L2 by hand": f"{ddn_distances[is_common].mean():.3f}",
        "Seconds": f"{result.seconds:.1f}",
        "Seconds by hand": f"{time.perf_counter() - start_time:.1f}",
    }


def run_eot_pgd(model: nn.Module, x: Tensor, labels: Tensor, epsilon: float) -> Tensor:
    """Return the 8-bit images of L∞ PGD (Madry et al., 2018) with EOT gradients."""
    images, radius = x, math.floor(epsilon * 255) / 255
    step_size = 4 * epsilon / PGD_STEP_COUNT
    for _ in range(PGD_STEP_COUNT):
        logits = sample_logits(model, images.requires_grad_()).flatten(0, 1)
        loss = cross_entropy(logits, labels.repeat(GRADIENT_SAMPLE_COUNT))
        (gradient,) = torch.autograd.grad(loss, images)
        images = (images.detach() + step_size * gradient.sign()).clamp(x - radius, x + radius)
        images = images.detach().clamp(0, 1)
    return quantize_to_8_bit(images)


def compare_with_pgd(image_count: int) -> list[dict[str, object]]:
    """Return a table row for each ε, with the robust accuracy of MNIST under Gaussian noise."""
    workload = load_workload("mnist", image_count)
    x, labels = workload.images, load_samples("mnist")[1][:image_count].to(workload.classes)
    model = defend(workload.model, NOISE_DEFENCES["mnist"])
    result = robustness(model, x, labels, "linf")
    rows: list[dict[str, object]] = []
    for epsilon in EPSILONS:
        pgd_images = run_eot_pgd(model, x.clone(), labels, epsilon)
        pgd_accuracy = estimate_prediction_rate(model, pgd_images, labels, 100).mean()
        accuracy = result.accuracy(epsilon)
        rows.append({"ε": epsilon, "robustness": f"{accuracy:.0%}", "PGD": f"{pgd_accuracy:.0%}"})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*NOISE_DEFENCES, "curve"])
    parser.add_argument(
        "--images", type=int, default=10, help="noise takes a third, its curve twice as many"
    )
    options = parser.parse_args()
    for part in options.parts:
        if part == "curve":
            title = f"Mean accuracy of mnist behind {NOISE_DEFENCES['mnist']}"
            print_table(title, compare_with_pgd(2 * options.images))
        else:
            workload = load_workload(part, options.images)
            rows = [compare_with_ddn(defence, workload) for defence in DETERMINISTIC_DEFENCES]
            subset = workload[: math.ceil(len(workload) / 3)]  # each EOT step takes several passes
            print_table("Targeted L2", [*rows, compare_with_ddn(NOISE_DEFENCES[part], subset)])


if __name__ == "__main__":
    main()
