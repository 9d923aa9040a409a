"""The measurements behind the paper's tables and findings, repeated on the shipped models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from tqdm import tqdm

from cw_core.attacks.api import attack
from cw_core.baselines import BASELINES
from cw_core.engine.problem import NORMS, Norm
from cw_core.errors import InputError
from cw_core.evaluation.attack_runner import CaseDistances, evaluate_attack
from cw_core.evaluation.setup import load_evaluation_setup
from cw_core.experiments.comparison import CW_NAME
from cw_core.experiments.design_choices import (
    VariantSetting,
    build_lecture_config,
    build_variant_grid,
)
from cw_core.experiments.distillation import build_temperature_grid
from cw_core.experiments.logit_path import logit_path
from cw_core.experiments.probing import predict_logits
from cw_core.experiments.sweeps import sweep_kappa
from cw_core.experiments.targets import sample_targets
from cw_core.experiments.transfer import TransferResult, evaluate_transfer
from cw_core.experiments.trials import Trial, run_trials
from cw_core.models.inputs import open_samples
from cw_core.models.loading import load_model
from cw_core.models.recipes import TEMPERATURES
from cw_core.models.registry import load_card

PAPER_IMAGE_COUNT = 1000
REDUCED_IMAGE_COUNT = 100
SLOW_BASELINE_IMAGE_COUNTS = {"L-BFGS": 10, "IGS": 20, "JSMA-Z": 20, "JSMA-F": 20}
PAPER_BASELINES = ("L-BFGS", "DeepFool", "FGS", "IGS", "JSMA-Z", "JSMA-F")
OBJECTIVES_MODEL_NAME = "mnist"


@dataclass(frozen=True)
class ReproductionConfig:
    """The settings that all tables share."""

    output_directory: Path  # holds the results files, from which an interrupted run resumes
    photo_directory: Path | None = None  # replaces the ImageNet samples
    max_image_count: int = PAPER_IMAGE_COUNT


class DistanceTableSpec(NamedTuple):
    model_name: str
    image_count: int
    baseline_names: Sequence[str] = ()


# The paper's Tables IV, V and VI.
DISTANCE_TABLES = {
    "mnist": DistanceTableSpec("mnist", PAPER_IMAGE_COUNT, PAPER_BASELINES),
    "cifar10": DistanceTableSpec("cifar10", REDUCED_IMAGE_COUNT, PAPER_BASELINES),
    "mnist-distilled": DistanceTableSpec("mnist-distilled-100", PAPER_IMAGE_COUNT),
    "cifar10-distilled": DistanceTableSpec("cifar10-distilled-100", REDUCED_IMAGE_COUNT),
    "imagenet": DistanceTableSpec(
        "imagenet-inception", REDUCED_IMAGE_COUNT, ("DeepFool", "FGS", "IGS")
    ),
}


class DistanceMeasurement(NamedTuple):
    model_name: str
    attack_name: str
    norm: Norm
    distances: CaseDistances
    cw_distances: CaseDistances | None = None  # for a baseline: C&W's, in the same image order


class LinearityMeasurement(NamedTuple):
    model_name: str
    pearson_r: list[float]  # one per image, for the logits along the path from x to x′


class TemperatureMeasurement(NamedTuple):
    temperature: int
    cw_success_rate: float
    cw_mean_distance: float
    baseline_success_rates: dict[str, float]


class TransferMeasurement(NamedTuple):
    victim_name: str
    trial: Trial[float]  # the attack on the source model; its setting is κ
    transfer: TransferResult


def measure_distances(
    config: ReproductionConfig, spec: DistanceTableSpec
) -> list[DistanceMeasurement]:
    """Evaluate C&W under each norm, each followed by the baselines of that norm."""
    model_name = spec.model_name
    data_path = config.photo_directory if model_name.startswith("imagenet") else None
    setup = load_evaluation_setup(model_name, data_path)
    cw_image_count = min(spec.image_count, config.max_image_count, len(setup.samples))

    def measure_attack(attack_name: str, image_count: int) -> CaseDistances:
        output_path = config.output_directory / f"{model_name}.{attack_name}.csv"
        evaluation = evaluate_attack(setup, attack_name, image_count, output_path)
        if evaluation.stored:  # one table must not mix solvers
            raise InputError(evaluation.stored.message)
        return evaluation.distances

    measurements = []
    for norm in NORMS:
        cw_distances = measure_attack(f"cw-{norm}", cw_image_count)
        measurements.append(DistanceMeasurement(model_name, CW_NAME, norm, cw_distances))
        for name in spec.baseline_names:
            if BASELINES[name].norm == norm:
                image_limit = SLOW_BASELINE_IMAGE_COUNTS.get(name, REDUCED_IMAGE_COUNT)
                distances = measure_attack(name.lower(), min(cw_image_count, image_limit))
                measurements.append(
                    DistanceMeasurement(model_name, name, norm, distances, cw_distances)
                )
    return measurements


def measure_objectives(config: ReproductionConfig) -> list[Trial[VariantSetting]]:
    """Run every objective under every box constraint (the paper's Table III)."""
    model, images, targets = _load_attack_inputs(config, OBJECTIVES_MODEL_NAME)
    return run_trials(build_variant_grid(model, build_lecture_config(images)), images, targets)


def measure_linearity(config: ReproductionConfig) -> list[LinearityMeasurement]:
    """Measure how linear the logits are between each image and its adversarial example."""
    measurements = []
    for model_name in ("mnist", "cifar10"):
        model, images, targets = _load_attack_inputs(config, model_name)
        result = attack(model, images, targets)
        pearson_r = [logit_path(model, result[index]).pearson_r for index in range(len(result))]
        measurements.append(LinearityMeasurement(model_name, pearson_r))
    return measurements


def measure_temperatures(config: ReproductionConfig) -> list[TemperatureMeasurement]:
    """Attack the distilled MNIST model of each temperature with C&W and with the baselines."""
    measurements = []
    for temperature in tqdm(TEMPERATURES, "temperature"):
        model, images, targets = _load_attack_inputs(config, f"mnist-distilled-{temperature}")
        grid = build_temperature_grid({temperature: model})
        cw_trial, *baseline_trials = run_trials(grid, images, targets)
        baseline_rates = {trial.setting.attack: trial.success_rate for trial in baseline_trials}
        measurements.append(
            TemperatureMeasurement(
                temperature, cw_trial.success_rate, cw_trial.mean_distance, baseline_rates
            )
        )
    return measurements


def measure_transfer(
    config: ReproductionConfig,
    source_name: str,
    victim_names: Iterable[str],
    kappas: Sequence[float],
) -> list[TransferMeasurement]:
    """Attack the source at each of `kappas`, starting at 0, and test transfer to each victim."""
    trials = sweep_kappa(*_load_attack_inputs(config, source_name), kappas)
    zero_kappa_result = trials[0].results[0]
    measurements = []
    for victim_name in victim_names:
        victim = load_model(victim_name)
        for trial in trials:
            transfer = evaluate_transfer(victim, trial.results[0], zero_kappa_result)
            measurements.append(TransferMeasurement(victim_name, trial, transfer))
    return measurements


def _load_attack_inputs(
    config: ReproductionConfig, model_name: str
) -> tuple[nn.Module, Tensor, Tensor]:
    """Return the model, its first samples and a random target for each."""
    model = load_model(model_name)
    indices = range(min(REDUCED_IMAGE_COUNT, config.max_image_count))
    images = open_samples(load_card(model_name)).read_batch(indices)
    return model, images, sample_targets(predict_logits(model, images), indices)
