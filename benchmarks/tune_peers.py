"""Select each peer's best hyperparameters for each model and step budget, on the tuning images."""

import json

from benchmarks.peers import (
    LATER_ATTACKS,
    PEER_STEP_BUDGETS,
    SETTINGS_PATH,
    Hyperparameters,
    Peer,
    score_images,
)
from benchmarks.workloads import MODEL_NAMES, Workload, load_workload

IMAGE_COUNTS, DEFAULT_IMAGE_COUNT = {"cifar10": 4, "imagenet-resnet18": 1}, 8


def select_hyperparameters(peer: Peer, workload: Workload, step_count: int) -> Hyperparameters:
    """Return those with the fewest failures, and then with the smallest total distance."""

    def compute_cost(hyperparameters: Hyperparameters) -> tuple[int, float]:
        images = peer.function(workload, step_count, **hyperparameters)
        distances = score_images(workload, peer.norm, images)
        return int(distances.isnan().sum()), float(distances.nansum())

    return min(peer.search_space, key=compute_cost)


def main() -> None:
    settings = {}
    for model_name in MODEL_NAMES:
        image_count = IMAGE_COUNTS.get(model_name, DEFAULT_IMAGE_COUNT)
        workload = load_workload(model_name, image_count, use_tuning_images=True)
        for peer in (peer for peer in LATER_ATTACKS if len(peer.search_space) > 1):
            for step_count in PEER_STEP_BUDGETS.select(workload.images.shape):
                key = peer.format_settings_key(workload, step_count)
                settings[key] = select_hyperparameters(peer, workload, step_count)
        content = {"command": "python -m benchmarks.tune_peers", "settings": settings}
        text = json.dumps(content, indent=1, ensure_ascii=False)
        SETTINGS_PATH.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
