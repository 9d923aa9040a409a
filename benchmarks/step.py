"""Time one solver step, relative to a bare forward and backward pass and to its FLOPs."""

from functools import partial
from statistics import median

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measurement import (
    compute_attack_distances,
    measure_median_seconds,
    measure_seconds,
    print_table,
)
from benchmarks.workloads import Workload, load_workload
from cw_core import attack
from cw_core.display.quantities import NORM_NAMES, format_number
from cw_core.engine.problem import NORMS

# The model, the batch size, the steps in one run, and the number of runs.
CONFIGS = (
    ("mnist", 1, 100, 15),
    ("mnist", 50, 20, 3),
    ("cifar10", 1, 100, 15),
    ("cifar10", 50, 20, 3),
    ("imagenet-resnet18", 1, 20, 3),
)


def run_bare_steps(workload: Workload, step_count: int) -> None:
    """Compute the logits and an input gradient `step_count` times, without the engine."""
    for _ in range(step_count):
        images = workload.images.clone().requires_grad_()
        torch.autograd.grad(workload.model(images)[:, 0].sum(), images)


def measure_peak_flops(device: torch.device) -> float:
    """Return the FLOP/s of a large float32 convolution, which is near the machine's peak."""
    images, filters = (
        torch.rand(shape, device=device).to(memory_format=torch.channels_last)
        for shape in ((16, 256, 34, 34), (256, 256, 3, 3))
    )
    flop_count = 2 * 16 * 32**2 * filters.numel()
    return flop_count / measure_median_seconds(lambda: torch.conv2d(images, filters))


def measure_step_cost(workload: Workload, step_count: int, repeat_count: int) -> dict[str, str]:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        workload.model(workload.images)
    # The input gradient takes as many FLOPs as the forward pass.
    min_seconds = 2 * counter.get_total_flops() / measure_peak_flops(workload.images.device)
    run_bare = partial(run_bare_steps, workload, step_count)
    bare_seconds = measure_median_seconds(run_bare, repeat_count)
    row = {
        "network": workload.model_name,
        "images": str(len(workload)),
        "floor, ms": format_number(1000 * min_seconds),
        "bare, ms": format_number(1000 * bare_seconds / step_count),
    }
    for norm in NORMS:
        result = attack(workload.model, workload.images, workload.targets, norm, steps=step_count)
        actual_step_count = max(trace.steps for trace in result.trace)
        run_attack = partial(compute_attack_distances, workload, norm, "float32", step_count)
        # The runs are interleaved, as a shared machine's speed drifts.
        ratio = median(
            measure_seconds(run_attack) / measure_seconds(run_bare) for _ in range(repeat_count)
        )
        row[f"{NORM_NAMES[norm]} ÷ bare"] = f"{ratio * step_count / actual_step_count:.2f}"
    return row


def main() -> None:
    rows = [
        measure_step_cost(load_workload(model_name, batch_size), step_count, repeat_count)
        for model_name, batch_size, step_count, repeat_count in CONFIGS
    ]
    print_table("One step in float32, with the call's other work shared among the steps", rows)


if __name__ == "__main__":
    main()
