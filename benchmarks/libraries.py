"""Time `attack` with its defaults, and compare it with the C&W libraries if they are installed."""

import argparse
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.measurement import (
    STEP_BUDGETS,
    compute_attack_distances,
    compute_distance_ratio,
    list_precisions,
    load_or_compute_distances,
    measure_latency,
    measure_seconds,
    print_table,
)
from benchmarks.peers import ADV_LIB_CW, ADV_LIB_CW_LINF, FOOLBOX_CW, Peer
from benchmarks.workloads import Workload, load_workload
from cw_core import attack
from cw_core.display.quantities import NORM_NAMES, format_duration, format_number, format_percent
from cw_core.engine.problem import NORMS, Norm
from cw_core.size_policy import BySize

PEER_STEP_COUNT = 1000  # for each value of c
LATENCY_IMAGE_COUNT = BySize(20, 20, 2)


class PeerConfig(NamedTuple):
    peer: Peer
    distance_image_count: int = 10


def run_paper_solver(workload: Workload, step_count: int) -> Tensor:
    model, images, targets = workload.model, workload.images, workload.targets
    return attack(model, images, targets, solver="paper", steps=step_count).adversarial


# The slowest peers get fewer images, so that the benchmark takes half an hour on two cores.
PEER_CONFIGS = {
    "mnist": [
        PeerConfig(FOOLBOX_CW),
        PeerConfig(ADV_LIB_CW),
        PeerConfig(Peer("our paper solver", "l2", run_paper_solver)),
        PeerConfig(ADV_LIB_CW_LINF, 5),
    ],
    "mnist-distilled-100": [PeerConfig(ADV_LIB_CW)],
    "cifar10": [PeerConfig(FOOLBOX_CW, 5)],
    "imagenet-mobilenet": [],
    "imagenet-resnet18": [],
}


def compute_peer_distances(config: PeerConfig, workload: Workload) -> Tensor:
    """Return the peer's distances on its subset of the images, cached on disk."""
    peer, subset = config.peer, workload[: config.distance_image_count]
    return load_or_compute_distances(
        f"{peer.name} {peer.norm} {PEER_STEP_COUNT}",
        subset,
        lambda: peers.score_images(subset, peer.norm, peer.run_attack(subset, PEER_STEP_COUNT)),
    )


def measure_attack_latency(
    workload: Workload, norm: Norm, precision: str, steps: int | None = None, c: float | None = None
) -> float:
    run_attack = partial(compute_attack_distances, norm=norm, precision=precision, steps=steps, c=c)
    if workload.images.is_cuda:  # the first attacks capture their CUDA graphs
        measure_latency(run_attack, workload, 3)
    return measure_latency(run_attack, workload, LATENCY_IMAGE_COUNT.select(workload.images.shape))


def benchmark_model(workload: Workload, peer_configs: list[PeerConfig]) -> None:
    @cache
    def compute_distances(norm: Norm, precision: str, steps: int | None) -> Tensor:
        return compute_attack_distances(workload, norm, precision, steps)

    def describe_default_attack(norm: Norm, precision: str) -> str:
        distances = compute_distances(norm, precision, None)
        success_rate = float(distances.isfinite().float().mean())
        latency = measure_attack_latency(workload, norm, precision)
        text = f"{format_number(float(distances.nanmean()))} in {format_duration(latency)}"
        return text if success_rate == 1 else f"{text} ({format_percent(success_rate)})"

    def compare_with_peer(config: PeerConfig) -> dict[str, str]:
        norm, peer_distances = config.peer.norm, compute_peer_distances(config, workload)

        def compute_ratio(steps: int | None = None) -> float:
            distances = compute_distances(norm, "float32", steps)[: len(peer_distances)]
            return compute_distance_ratio(distances, peer_distances)

        matching_steps = next((steps for steps in STEP_BUDGETS if compute_ratio(steps) <= 1), None)

        def measure_our_latencies() -> Tensor:
            measure_at = partial(measure_attack_latency, workload, norm, "float32")
            return torch.tensor([measure_at(matching_steps), measure_at(None)])

        # Ours are measured before and after the peer's, as a shared machine's speed drifts.
        first_latencies = measure_our_latencies()
        run_peer = partial(config.peer.run_attack, step_count=PEER_STEP_COUNT)
        peer_latency = measure_latency(run_peer, workload, 1)
        mean_latencies = (first_latencies + measure_our_latencies()) / 2
        matching_latency, default_latency = mean_latencies.tolist()
        speedup = f"{peer_latency / matching_latency:.0f}× ({matching_steps} steps)"
        return {
            "norm": NORM_NAMES[norm],
            "peer": config.peer.name,
            "solved": f"{int(peer_distances.isfinite().sum())} of {len(peer_distances)}",
            "its distance": f"{peer_distances.nanmean():.4g}",
            "its time": format_duration(peer_latency),
            "we reach it sooner by": speedup if matching_steps else "not reached",
            "our default ÷ its distance": f"{compute_ratio():.3f}",
            "our default is faster by": f"{peer_latency / default_latency:.0f}×",
        }

    precisions = list_precisions(workload)
    cold_seconds = measure_seconds(
        partial(compute_attack_distances, workload[:1], "l2", precisions[-1])
    )
    rows = [
        {"precision": precision}
        | {NORM_NAMES[norm]: describe_default_attack(norm, precision) for norm in NORMS}
        | {"L2 at c = 1": format_duration(measure_attack_latency(workload, "l2", precision, c=1))}
        for precision in precisions
    ]
    name = workload.model_name
    print_table(f"{name}: {len(workload)} images; first call {format_duration(cold_seconds)}", rows)
    if peer_configs:
        rows = [compare_with_peer(config) for config in peer_configs]
        print_table(f"{name} against peers, in float32", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(PEER_CONFIGS))
    parser.add_argument(
        "--store",
        action="store_true",
        help="only cache the peers' distances, which does not need an idle machine",
    )
    options = parser.parse_args()
    for model_name in options.models:
        workload = load_workload(model_name, 6 if model_name.startswith("imagenet") else 50)
        peer_configs = PEER_CONFIGS.get(model_name, []) if peers.ARE_INSTALLED else []
        if options.store:
            for config in peer_configs:
                compute_peer_distances(config, workload)
        else:
            benchmark_model(workload, peer_configs)


if __name__ == "__main__":
    main()
