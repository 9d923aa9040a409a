"""Compare the trade-off of distance and time with that of the attacks published after C&W."""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from benchmarks.measurement import (
    STEP_BUDGETS,
    compute_attack_distances,
    compute_distance_ratio,
    list_precisions,
    measure_seconds,
    print_table,
)
from benchmarks.peers import LATER_ATTACKS, PEER_STEP_BUDGETS, Peer, score_images
from benchmarks.workloads import MODEL_NAMES, Workload, find_external_models, load_workload
from cw_core.display.quantities import NORM_NAMES
from cw_core.engine.problem import NORMS, Norm
from cw_core.size_policy import BySize

MAX_MATCHING_RATIO = 1.01  # our mean distance matches a peer's if their ratio is at most this
LATENCY_IMAGE_COUNT = BySize(5, 5, 1)
MAX_REPEATED_STEP_COUNT = 200  # a longer run's latency is measured on one image only


class FrontierPoint(NamedTuple):
    """One attack's distances and times at one step budget."""

    name: str  # a peer's name, or our precision
    step_count: int
    distances: Tensor
    batch_seconds: float
    run_attack: Callable[[Workload], Tensor]
    latency: float = math.nan  # seconds at a batch size of 1


def get_image_count(model_name: str) -> int:
    return 4 if model_name.startswith("imagenet") else 10


def measure_point(
    name: str,
    step_count: int,
    workload: Workload,
    run_attack: Callable[[Workload], Tensor],
    score_output: Callable[[Tensor], Tensor],
) -> FrontierPoint:
    """Time `run_attack` on the batch. `score_output`, which is not timed, gives the distances."""
    outputs = []
    batch_seconds = measure_seconds(lambda: outputs.append(run_attack(workload)))
    return FrontierPoint(name, step_count, score_output(outputs[0]), batch_seconds, run_attack)


def measure_our_point(
    workload: Workload, norm: Norm, precision: str, step_count: int
) -> FrontierPoint:
    run_attack = partial(compute_attack_distances, norm=norm, precision=precision, steps=step_count)
    return measure_point(precision, step_count, workload, run_attack, Tensor.cpu)


def measure_peer_point(workload: Workload, peer: Peer, step_count: int) -> FrontierPoint:
    peer.run_attack(workload[:1], 12)  # a warm-up
    run_attack = partial(peer.run_attack, step_count=step_count)
    score_output = partial(score_images, workload, peer.norm)
    return measure_point(peer.name, step_count, workload, run_attack, score_output)


def add_latencies(points: list[FrontierPoint], workload: Workload) -> list[FrontierPoint]:
    """Return `points` with latencies. Runs are interleaved, as the machine's speed drifts."""
    timings: list[tuple[FrontierPoint, list[float]]] = [(point, []) for point in points]
    for index in range(LATENCY_IMAGE_COUNT.select(workload.images.shape)):
        single_image = workload[index : index + 1]
        for point, times in timings:
            if not times or point.step_count <= MAX_REPEATED_STEP_COUNT:
                times.append(measure_seconds(partial(point.run_attack, single_image)))
    return [point._replace(latency=fmean(times)) for point, times in timings]


def compare_attacks(
    workload: Workload, norm: Norm, peers: list[Peer], use_first_budget_only: bool
) -> tuple[dict[str, list[FrontierPoint]], list[FrontierPoint]]:
    """Return our points for each precision, and the peers' points.

    Our step budget grows until it matches every peer. Our last point gets as much time as the
    fastest peer takes at its largest budget.
    """
    peer_budgets = PEER_STEP_BUDGETS.select(workload.images.shape)
    peer_budgets = peer_budgets[:1] if use_first_budget_only else peer_budgets
    max_budget = peer_budgets[-1]
    peer_points = [
        measure_peer_point(workload, peer, budget) for peer in peers for budget in peer_budgets
    ]
    points = list(peer_points)
    for precision in list_precisions(workload):
        compute_attack_distances(workload[:1], norm, precision, 20)  # a warm-up
        series: list[FrontierPoint] = []
        for budget in (budget for budget in STEP_BUDGETS if budget < max_budget):
            series.append(measure_our_point(workload, norm, precision, budget))
            if all(find_first_match(series, point) for point in select_successful(peer_points)):
                break
        points += series
    points = add_latencies(points, workload)
    peer_points, our_points = points[: len(peer_points)], {}
    for precision in list_precisions(workload):
        series = [point for point in points if point.name == precision]
        last = series[-1]
        time_ratio = min(
            min(point.batch_seconds / last.batch_seconds, point.latency / last.latency)
            for point in peer_points
            if point.step_count == max_budget
        )
        equal_time = measure_our_point(workload, norm, precision, int(time_ratio * last.step_count))
        our_points[precision] = series + add_latencies([equal_time], workload)
    return our_points, peer_points


def select_successful(points: list[FrontierPoint]) -> list[FrontierPoint]:
    """Return the points that succeed on at least one image."""
    return [point for point in points if point.distances.isfinite().any()]


def find_first_match(
    our_points: list[FrontierPoint], peer_point: FrontierPoint
) -> FrontierPoint | None:
    for point in our_points:
        if compute_distance_ratio(point.distances, peer_point.distances) <= MAX_MATCHING_RATIO:
            return point
    return None


def compute_speedups(
    our_points: list[FrontierPoint], peer_point: FrontierPoint
) -> tuple[float, float]:
    """Return the speedups for one image and for the batch, or zeros if no point matches."""
    if not (match := find_first_match(our_points, peer_point)):
        return 0, 0
    return peer_point.latency / match.latency, peer_point.batch_seconds / match.batch_seconds


def summarise_comparison(
    title: str, our_points: list[FrontierPoint], peer_points: list[FrontierPoint]
) -> dict[str, str]:
    """Return a table row that compares each metric with the peer that is best on it."""
    peer_points = select_successful(peer_points)
    row = {"norm": title, "precision": our_points[0].name}
    for step_count in sorted({point.step_count for point in peer_points}):
        speedups = [
            (*compute_speedups(our_points, point), point.name)
            for point in peer_points
            if point.step_count == step_count
        ]
        single_speedup, _, name = min(speedups)
        batch_speedup = min(speedup for _, speedup, _ in speedups)
        text = f"{single_speedup:.1f}× / {batch_speedup:.1f}×" if single_speedup else "not reached"
        row[f"{step_count} steps: faster by, alone / batch"] = f"{text} ({name})"
    ratio, name = max(
        (compute_distance_ratio(our_points[-1].distances, point.distances), point.name)
        for point in peer_points
    )
    return row | {"in equal time: ours ÷ best": f"{ratio:.3f} ({name})"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="default: five of ours, and those of --outside")
    parser.add_argument("--tuning", action="store_true", help="use the tuning images")
    parser.add_argument("--short", action="store_true", help="run the peers for 100 steps only")
    parser.add_argument(
        "--outside", type=Path, metavar="DIRECTORY", help="as for benchmarks.strength"
    )
    options = parser.parse_args()
    external_models = find_external_models(options.outside)
    for name in options.models or [*MODEL_NAMES, *external_models]:
        batch_size, is_external = get_image_count(name), name in external_models
        if is_external:  # some targets are unreachable on certified models
            template = load_workload("cifar10" if "cifar" in name else "mnist", batch_size)
            model = external_models[name]()
            untargeted = replace(template, model_name=name, model=model).make_untargeted()
            comparisons = [(norm, untargeted) for norm in NORMS]
        else:
            targeted = load_workload(name, batch_size, options.tuning)
            comparisons = [(norm, targeted) for norm in NORMS]
            comparisons.append(("l0", targeted.make_untargeted()))
        rows = []
        for norm, workload in comparisons:
            peers = [
                peer
                for peer in LATER_ATTACKS
                if peer.norm == norm
                and (peer.supports_targets == workload.is_targeted or is_external)
            ]
            if is_external and norm == "l0":  # FMN crashes once its pixel budget reaches 0
                peers = [peer for peer in peers if peer.name != "FMN"]
            our_points, peer_points = compare_attacks(workload, norm, peers, options.short)
            title = NORM_NAMES[norm] + ("" if workload.is_targeted else ", untargeted")
            rows += [summarise_comparison(title, each, peer_points) for each in our_points.values()]
        print_table(f"{name}, a batch of {batch_size}", rows)


if __name__ == "__main__":
    main()
