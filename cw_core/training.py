"""Standard training, defensive distillation and adversarial training."""

import copy
import json
import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from tqdm import tqdm

from cw_core.data.datasets import CLASS_NAMES, IMAGE_SHAPES, DatasetSplit, load_split
from cw_core.engine.device import has_fast_bfloat16, select_device
from cw_core.errors import InputError
from cw_core.files import report_write_errors, validate_writable, write_atomically
from cw_core.locations import PRETRAINED, find_unused_path
from cw_core.models import architectures
from cw_core.models.recipes import RECIPES, Recipe, describe_recipe

MEAN, STD = 0.5, 1.0  # the paper trains on x − 0.5


def validate_training_request(name: str, output_directory: Path) -> None:
    """Raise InputError unless `name` has a recipe, and `output_directory` can take its files."""
    if name not in RECIPES:
        raise InputError(f"There is no recipe for {name!r}. Choose from: {', '.join(RECIPES)}.")
    card_path = output_directory / f"{name}.json"
    if os.path.lexists(card_path):
        raise InputError(f"{card_path} exists. Rename it, or choose another output directory.")
    missing_directories = [path for path in card_path.parents if not os.path.lexists(path)]
    validate_writable(missing_directories[-1] if missing_directories else card_path)


def train_model(
    name: str, output_directory: Path, data_file: Path | None = None, epochs: int | None = None
) -> float:
    """Train a model, save its weights and card, and return its test accuracy.

    Args:
        name: a key of `RECIPES`.
        output_directory: receives the files. It is created if necessary.
        data_file: a .npz file with x_train, y_train, x_test and y_test. None downloads the dataset.
        epochs: overrides the recipe's epoch count.
    """
    validate_training_request(name, output_directory)
    recipe = replace(RECIPES[name], epochs=epochs) if epochs else RECIPES[name]
    training_set = _select_subset(load_split(recipe.data_set, "train", data_file), recipe)
    test_set = load_split(recipe.data_set, "test", data_file)
    with report_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(recipe.seed)
    architecture = getattr(architectures, f"{recipe.data_set}_network")
    model = nn.Sequential(architectures.Normalise([MEAN], [STD]), architecture())
    if recipe.initial_weights:
        model[1].load_state_dict(load_file(PRETRAINED / f"{recipe.initial_weights}.safetensors"))
    model.to(select_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
    teacher = None
    if recipe.temperature:
        teacher = _distil_model(model, training_set, recipe, name)
    else:
        _fit_model(model, training_set.pixels, training_set.labels, recipe, name)

    card: dict[str, Any] = {
        "description": describe_recipe(recipe),
        "architecture": f"{architectures.__name__}.{architecture.__name__}",
        "weights": _save_weights(model, output_directory / f"{name}.safetensors"),
        "input_size": IMAGE_SHAPES[recipe.data_set],
        "mean": [MEAN],
        "std": [STD],
        "classes": CLASS_NAMES[recipe.data_set],
        "samples": recipe.data_set,
        "accuracy": _compute_accuracy(model, test_set),
        "training": {"command": f"cw-explorer train {name}", **asdict(recipe)},
    }
    if teacher:
        card["teacher"] = _save_weights(teacher, output_directory / f"{name}.teacher.safetensors")
        card["training"]["teacher_accuracy"] = _compute_accuracy(teacher, test_set)
    # A model is listed as soon as its card exists, so write the card last.
    card_text = json.dumps(card, indent=2, ensure_ascii=False) + "\n"
    write_atomically(find_unused_path(output_directory / f"{name}.json"), card_text.encode())
    return float(card["accuracy"])


def _distil_model(
    student: nn.Sequential, data: DatasetSplit, recipe: Recipe, name: str
) -> nn.Sequential:
    """Train a teacher at temperature T, then `student` at T on its soft labels. Return the teacher.

    As in the authors' code, both are initialised by one epoch at T = 1.
    """
    warm_up_recipe = replace(recipe, epochs=1, temperature=None)
    _fit_model(student, data.pixels, data.labels, warm_up_recipe, f"{name}, warm-up")
    teacher = copy.deepcopy(student)
    _fit_model(teacher, data.pixels, data.labels, recipe, f"{name}, teacher")
    soft_labels = (_predict_logits(teacher, data.pixels) / (recipe.temperature or 1)).softmax(1)
    _fit_model(student, data.pixels, soft_labels, recipe, f"{name}, student")
    return teacher


def _fit_model(
    model: nn.Module, pixels: Tensor, labels: Tensor, recipe: Recipe, progress_label: str
) -> None:
    """Minimise the cross-entropy of softmax(Z/T).

    Args:
        model: trained in place, and left in evaluation mode.
        pixels: uint8, N×C×H×W.
        labels: N class indices, or N×classes soft labels.
        recipe: the hyperparameters.
        progress_label: the progress bar's description.
    """
    device = next(model.parameters()).device
    step_count = recipe.epochs * math.ceil(len(pixels) / recipe.batch_size)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=recipe.weight_decay, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, recipe.learning_rate, step_count)
    batches = (
        indices
        for _ in range(recipe.epochs)
        for indices in torch.randperm(len(pixels)).split(recipe.batch_size)
    )
    progress_bar = tqdm(batches, progress_label, step_count, unit="batch", mininterval=1)
    for step, indices in enumerate(progress_bar):
        x, y = pixels[indices].to(device) / 255, labels[indices].to(device)
        if recipe.mirror:
            x = torch.where(torch.rand(len(x), 1, 1, 1, device=device) < 0.5, x.flip(3), x)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
            if recipe.epsilon:  # ramp ε up, because training does not converge from the full ε
                epsilon = recipe.epsilon * min(1, 3 * step / step_count)
                x = _run_pgd(model.eval(), x, y, epsilon, recipe)
            logits = model.train()(x)
        optimiser.zero_grad()
        cross_entropy(logits.float() / (recipe.temperature or 1), y).backward()
        optimiser.step()
        scheduler.step()
    model.eval().half().float()  # so that accuracy is measured on the stored float16 weights


def _run_pgd(model: nn.Module, x: Tensor, labels: Tensor, epsilon: float, recipe: Recipe) -> Tensor:
    """Return adversarial examples from PGD with a random start (Madry et al., 2018)."""

    def project(delta: Tensor) -> Tensor:
        is_l2 = recipe.norm == "l2"
        delta = delta.renorm(2, 0, epsilon) if is_l2 else delta.clamp(-epsilon, epsilon)
        return (x + delta).clamp(0, 1)

    adversarial = project(epsilon * (2 * torch.rand_like(x) - 1))
    step_size = 2 * epsilon / recipe.pgd_step_count
    for _ in range(recipe.pgd_step_count):
        loss = cross_entropy(model(adversarial.requires_grad_()), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, adversarial)
        direction = normalize(gradient, dim=(1, 2, 3)) if recipe.norm == "l2" else gradient.sign()
        adversarial = project(adversarial.detach() - x + step_size * direction)
    return adversarial


def _select_subset(data: DatasetSplit, recipe: Recipe) -> DatasetSplit:
    middle = len(data.labels) // 2
    subset = {None: slice(None), "first": slice(middle), "second": slice(middle, None)}[recipe.half]
    return DatasetSplit(data.pixels[subset], data.labels[subset])


@torch.no_grad()
def _predict_logits(model: nn.Module, pixels: Tensor) -> Tensor:
    device = next(model.parameters()).device
    return torch.cat([model(batch.to(device) / 255).cpu() for batch in pixels.split(128)])


def _compute_accuracy(model: nn.Module, data: DatasetSplit) -> float:
    predictions = _predict_logits(model, data.pixels).argmax(1)
    return int((predictions == data.labels).sum()) / len(data.labels)


def _save_weights(model: nn.Sequential, file: Path) -> str:
    """Save the network's weights in float16, and return the file name that was used.

    An existing `file` is not overwritten, because a renamed card may still refer to it.
    """
    state_dict = {
        key: tensor.half().contiguous().cpu() for key, tensor in model[1].state_dict().items()
    }
    file = find_unused_path(file)
    write_atomically(file, save(state_dict))
    return file.name
