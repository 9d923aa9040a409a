"""Compare `attack` and `robustness` on robust models with the best distance of any attack."""

from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from benchmarks.measurement import load_or_compute_distances, print_table
from benchmarks.peers import LATER_ATTACKS, Peer, score_images
from benchmarks.robust_workloads import build_parser, load_robust_workloads
from benchmarks.workloads import Workload
from cw_core import attack, robustness
from cw_core.display.quantities import NORM_NAMES, format_number
from cw_core.engine.problem import NORMS, Norm

TEST_ROWS = slice(4000, 4020)
PEER_NAMES = ("DDN", "FMN", "PDPGD", "σ-zero")


def compute_peer_distances(workload: Workload, peer: Peer) -> Tensor:
    """Return the peer's distances at 1,000 steps, cached on disk."""

    def run_peer() -> Tensor:
        try:
            return score_images(workload, peer.norm, peer.run_attack(workload, 1000))
        except RuntimeError:  # FMN can crash under L0, once its pixel budget reaches 0
            return torch.full((len(workload),), torch.nan)

    return load_or_compute_distances(f"{peer.name} {peer.norm} untargeted", workload, run_peer)


def compare_distances(workload: Workload, norm: Norm) -> dict[str, str]:
    """Return a table row with each attack's mean distance relative to the best known one."""
    run_attack = partial(attack, workload.model, workload.images, None, norm)
    default_result, long_result = run_attack(), run_attack(steps=1500)
    evaluation = robustness(workload.model, workload.images, workload.classes, norm, quantize=True)
    peers = [peer for peer in LATER_ATTACKS if peer.norm == norm and peer.name in PEER_NAMES]
    peer_distances = torch.stack([compute_peer_distances(workload, peer) for peer in peers])
    all_distances = torch.stack(
        [default_result.distance, long_result.distance, evaluation.distance, *peer_distances]
    )
    best_distances = all_distances.nan_to_num(torch.inf, torch.inf).amin(0)

    def format_ratio_to_best(distances: Tensor) -> str:
        is_solved = distances.isfinite()
        failure_count = int((best_distances.isfinite() & ~is_solved).sum())
        ratio = f"{distances[is_solved].mean() / best_distances[is_solved].mean():.2f}"
        return f"{ratio}, {failure_count} missed" if failure_count else ratio

    return {
        "network": workload.model_name,
        "norm": NORM_NAMES[norm],
        "best known": format_number(float(best_distances[best_distances.isfinite()].mean())),
        "attack": format_ratio_to_best(default_result.distance),
        "its steps": f"{fmean(trace.steps for trace in default_result.trace):.0f}",
        "robustness": format_ratio_to_best(evaluation.distance),
        "all peers together": format_ratio_to_best(peer_distances.nan_to_num(torch.inf).amin(0)),
    }


def main() -> None:
    for workload in load_robust_workloads(build_parser(__doc__).parse_args(), TEST_ROWS):
        rows = [compare_distances(workload.make_untargeted(), norm) for norm in NORMS]
        print_table(workload.model_name, rows)


if __name__ == "__main__":
    main()
