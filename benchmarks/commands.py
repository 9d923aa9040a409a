"""Time the command line, relative to importing torch and to calling the engine directly."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.measurement import measure_median_seconds, measure_seconds, print_table
from cw_core import attack, load_model, load_samples
from cw_core.data.images import convert_to_pixels, encode_png
from cw_core.display.quantities import format_duration
from cw_core.evaluation.attack_runner import evaluate_attack
from cw_core.evaluation.setup import load_evaluation_setup

IMAGE_COUNT = 35


def run_python(*arguments: object) -> float:
    """Run Python in a subprocess, and return its peak memory in MB."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} exited with status {os.waitstatus_to_exitcode(status)}.")
    return usage.ru_maxrss / 1024


def benchmark_commands(temporary_directory: Path) -> None:
    model, (images, labels) = load_model("mnist"), load_samples("mnist")
    image_path = temporary_directory / "x.png"
    image_path.write_bytes(encode_png(convert_to_pixels(images[0])))
    run_cli = partial(run_python, "-m", "cw_core")
    import_seconds = measure_median_seconds(partial(run_python, "-c", "import torch"))
    help_seconds = measure_median_seconds(partial(run_cli, "--help"))
    attack_seconds = measure_median_seconds(partial(run_cli, "attack", image_path, "--target", 3))

    targets = (labels[:IMAGE_COUNT, None] + torch.arange(1, 10)).flatten() % 10
    attack(model, images[:63], 3)  # a warm-up
    engine_seconds = measure_seconds(
        lambda: attack(model, images[:IMAGE_COUNT].repeat_interleave(9, 0), targets)
    )
    output_path = temporary_directory / "timed.csv"
    evaluate_seconds = measure_seconds(
        lambda: evaluate_attack(load_evaluation_setup("mnist"), "cw-l2", IMAGE_COUNT, output_path)
    )

    data_path = temporary_directory / "data.npz"
    pixels = (255 * images[:, 0]).round().byte().repeat(10, 1, 1)
    np.savez(data_path, x_test=pixels, y_test=labels.repeat(10))
    run_deepfool = partial(run_cli, "evaluate", "--attack", "deepfool", "--data", data_path)
    small_run_megabytes, large_run_megabytes = (
        run_deepfool("--images", image_count, "--out", temporary_directory / f"{image_count}.csv")
        for image_count in (1000, 10_000)
    )
    metrics = {
        "`--help`": format_duration(help_seconds),
        "`attack` on MNIST": (
            f"{format_duration(attack_seconds)}, "
            f"{attack_seconds / import_seconds:.2f}× `import torch`"
        ),
        f"`evaluate`, {9 * IMAGE_COUNT} L2 attacks": (
            f"{format_duration(evaluate_seconds)}, "
            f"{evaluate_seconds / engine_seconds:.2f}× one call of `attack`"
        ),
        "`evaluate` with DeepFool, peak memory": (
            f"{small_run_megabytes:.0f} MB for 1,000 images, "
            f"{large_run_megabytes:.0f} MB for 10,000"
        ),
    }
    print_table("Commands", [{"command": name, "takes": text} for name, text in metrics.items()])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        benchmark_commands(Path(directory))
