"""Robust models, with labelled test images on which no hyperparameter was tuned."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.held_out_models import HELD_OUT_RECIPES, load_held_out_model
from benchmarks.workloads import Workload, find_external_models
from cw_core import load_model
from cw_core.engine.device import select_device


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that `load_robust_workloads` reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a directory with mnist.npz and cifar10.npz")
    parser.add_argument("models", nargs="*", help="default: mnist-robust and those of --outside")
    parser.add_argument(
        "--outside",
        type=Path,
        metavar="DIRECTORY",
        help="third-party models: its networks.py is executed, and defines NAMES and load(name)",
    )
    return parser


def load_robust_workloads(options: argparse.Namespace, rows: slice) -> Iterator[Workload]:
    """Yield an untargeted workload on `rows` of each model's test set, with labels as classes."""
    external_models = find_external_models(options.outside)
    for name in options.models or ["mnist-robust", *external_models]:
        if name in external_models:
            model = external_models[name]()
        else:
            loader = load_held_out_model if name in HELD_OUT_RECIPES else load_model
            model = loader(name).requires_grad_(False)
        with np.load(options.data / ("cifar10.npz" if "cifar" in name else "mnist.npz")) as arrays:
            pixels, labels = (torch.from_numpy(arrays[key][rows]) for key in ("x_test", "y_test"))
        images = pixels.reshape(*pixels.shape[:3], -1).permute(0, 3, 1, 2).contiguous() / 255
        device = select_device()
        images, labels = images.to(device), labels.flatten().long().to(device)
        yield Workload(name, model.to(device), images, labels, is_targeted=False)
