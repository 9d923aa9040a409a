"""Carlini and Wagner's attacks, fast enough to watch. docs/api.md is the reference."""

import os
import sys

# Lazy, so that `cw-explorer --help` does not wait for torch.
lazy from cw_core.attacks.api import attack
lazy from cw_core.attacks.paper.settings import Paper
lazy from cw_core.defences import defend
lazy from cw_core.engine.result import Result
lazy from cw_core.errors import InputError
lazy from cw_core.evaluation.accuracy import Robustness
lazy from cw_core.evaluation.robustness import robustness
lazy from cw_core.launcher import explore
lazy from cw_core.models.inputs import load_samples, read_image
lazy from cw_core.models.loading import load_model
lazy from cw_core.models.registry import list_models

# On Linux, torch's idle threads spin 300,000 times before they sleep, which takes the CPU from the
# others if another program keeps a core busy. OpenMP reads these variables once, as torch loads.
if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

__all__ = [
    "InputError",
    "Paper",
    "Result",
    "Robustness",
    "attack",
    "defend",
    "explore",
    "list_models",
    "load_model",
    "load_samples",
    "read_image",
    "robustness",
]
