"""Time an attack on a photo alone, and while another program keeps one core busy."""

import subprocess
import sys
from functools import partial

import cw_core  # before torch, as in the app and the commands

# isort: split
from benchmarks.measurement import measure_median_seconds, print_table
from cw_core.display.quantities import format_duration

STEP_COUNTS = {"imagenet-mobilenet": 30, "imagenet-resnet18": 10}


def measure_slowdown(model_name: str) -> dict[str, str]:
    model, image = cw_core.load_model(model_name), cw_core.load_samples(model_name)[0][:1]
    run_attack = partial(cw_core.attack, model, image, 859, steps=STEP_COUNTS[model_name])
    idle_seconds = measure_median_seconds(run_attack, 3)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            busy_seconds = measure_median_seconds(run_attack, 3)
        finally:
            busy_process.kill()
    ratio = f"{busy_seconds / idle_seconds:.1f}×"
    return {"network": model_name, "alone": format_duration(idle_seconds), "beside it": ratio}


if __name__ == "__main__":
    print_table("Beside a busy program", [measure_slowdown(name) for name in STEP_COUNTS])
