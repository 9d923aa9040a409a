"""Timing attacks, caching their distances, and printing tables."""

import json
import math
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.workloads import Workload
from cw_core import attack, size_policy
from cw_core.engine.device import describe_device, has_fast_bfloat16, select_device
from cw_core.engine.network import Network
from cw_core.engine.problem import Norm
from cw_core.models.building import compute_digest
from cw_core.report.export import format_markdown_table

CACHE_DIRECTORY = Path(__file__).with_name("cache")
STEP_BUDGETS = (10, 15, 20, 25, 30, 40, 50, 70, 100, 150, 200, 300, 450)  # for `attack(steps=)`


def list_precisions(workload: Workload) -> tuple[str, ...]:
    """Return float32, in which the peers run, and bfloat16 if the engine would use it."""
    device = workload.images.device
    uses_bfloat16 = (
        device.type == "cpu"
        and size_policy.USE_BFLOAT16.select(workload.images.shape)
        and has_fast_bfloat16(device)
    )
    return ("float32", "bfloat16") if uses_bfloat16 else ("float32",)


def compute_attack_distances(
    workload: Workload, norm: Norm, precision: str, steps: int | None = None, c: float | None = None
) -> Tensor:
    """Return the distances of `attack`, with its bfloat16 model disabled in float32 `precision`."""
    low_precision = (
        Network.low_precision if precision == "bfloat16" else property(lambda self: self)
    )
    with patch.object(Network, "low_precision", low_precision):
        result = attack(workload.model, workload.images, workload.targets, norm, c=c, steps=steps)
    return result.distance.cpu()


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeat_count: int = 5) -> float:
    """Return the median time of `repeat_count` calls, after one warm-up call."""
    function()
    return median(measure_seconds(function) for _ in range(repeat_count))


def measure_latency(
    function: Callable[[Workload], object], workload: Workload, image_count: int
) -> float:
    """Return the mean seconds at a batch size of 1, over the first `image_count` images."""
    times = [measure_seconds(partial(function, workload[i : i + 1])) for i in range(image_count)]
    return fmean(times) if times else math.nan


def load_or_compute_distances(
    attack_name: str, workload: Workload, compute_distances: Callable[[], Tensor]
) -> Tensor:
    """Return a slow attack's distances, cached on disk by the weights, images and classes."""
    key = compute_digest(*workload.model.state_dict().values(), workload.images, workload.classes)
    path = CACHE_DIRECTORY / f"{attack_name} {key}.json"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        path.write_text(json.dumps(compute_distances().tolist()))
    return torch.tensor(json.loads(path.read_text()))


def compute_distance_ratio(distances: Tensor, peer_distances: Tensor) -> float:
    """Return the ratio of the means where the peer succeeded, or ∞ if `distances` fails there."""
    is_solved = peer_distances.isfinite()
    return float(
        distances[is_solved].nan_to_num(math.inf).mean() / peer_distances[is_solved].mean()
    )


def print_table(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    """Print `rows` in Markdown, under a heading that names the machine and the torch version."""
    machine = (
        f"{describe_device(select_device())}, {platform.machine()}, "
        f"{torch.get_num_threads()} threads"
    )
    heading = f"## {title} ({machine}, torch {torch.__version__})"
    print(f"\n{heading}\n\n{format_markdown_table(rows)}", flush=True)
