"""Measure which attacks defensive distillation stops, and which it does not."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from torch import Tensor, nn

from cw_core.attacks.api import attack
from cw_core.baselines import BASELINES, baseline
from cw_core.engine.problem import NORMS, Norm
from cw_core.experiments.comparison import CW_NAME, run_untargeted
from cw_core.experiments.probing import predict_logits
from cw_core.experiments.trials import ExperimentGrid
from cw_core.models.cards import Card
from cw_core.models.counterparts import is_compatible

# The output that an attack differentiates: softmax(Z), softmax(Z/T) or Z.
type GradientSource = Literal["softmax", "divided", "logits"]
GRADIENT_SOURCES: tuple[GradientSource, ...] = ("softmax", "divided", "logits")
BASELINE_NAMES = ("L-BFGS", "DeepFool", "FGSM", "BIM", "JSMA")


# The field names of these three settings are CSV columns.
class GradientSourceSetting(NamedTuple):
    attack: str
    norm: Norm
    route: GradientSource


class TemperatureSetting(NamedTuple):
    attack: str
    temperature: int


class NetworkSetting(NamedTuple):
    network: str
    norm: Norm


class SoftLabels(NamedTuple):
    """Class probabilities for one image, where T is the distillation temperature."""

    teacher: Tensor  # softmax(Z/T): the student's training labels
    student_training: Tensor  # softmax(Z/T)
    student_inference: Tensor  # softmax(Z)


class DistillationGroup(NamedTuple):
    """The names of an undistilled model and of its distilled counterparts."""

    undistilled: str
    students: dict[int, str]  # by temperature, in ascending order


class _TemperatureScaledModel(nn.Module):
    def __init__(self, model: nn.Module, temperature: float) -> None:
        super().__init__()
        self.model, self.temperature = model, temperature

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images) / self.temperature  # type: ignore[no-any-return]


# The engine caches its copy of a model only while that model is alive, so reuse the wrappers.
_get_temperature_scaled_model = lru_cache(maxsize=8)(_TemperatureScaledModel)


def find_distillation_group(card: Card, cards: Mapping[str, Card]) -> DistillationGroup | None:
    """Return the group of `card`, or else that of its data set, if either has distilled models."""
    for undistilled in (card.name.partition("-distilled-")[0], card.samples):
        students = {
            int(candidate.training["temperature"]): name
            for name, candidate in cards.items()
            if candidate.teacher
            and name == f"{undistilled}-distilled-{candidate.training.get('temperature')}"
        }
        if students and undistilled in cards and is_compatible(cards[undistilled], card):
            return DistillationGroup(undistilled, dict(sorted(students.items())))
    return None


def compute_soft_labels(
    teacher: nn.Module, student: nn.Module, image: Tensor, temperature: float
) -> SoftLabels:
    """Return both models' probabilities for the 1×C×H×W `image`."""
    teacher_logits = predict_logits(teacher, image)[0]
    student_logits = predict_logits(student, image)[0]
    return SoftLabels(
        teacher=(teacher_logits / temperature).softmax(0),
        student_training=(student_logits / temperature).softmax(0),
        student_inference=student_logits.softmax(0),
    )


def build_gradient_source_grid(
    student: nn.Module, temperature: float, image_shape: Sequence[int]
) -> ExperimentGrid[GradientSourceSetting]:
    """Return C&W under each norm, then each baseline with each gradient source.

    Args:
        student: the distilled model to attack.
        temperature: the temperature at which `student` was trained.
        image_shape: C×H×W. Baselines that do not support it are omitted.
    """
    grid = {
        GradientSourceSetting(CW_NAME, norm, "logits"): partial(attack, student, norm=norm)
        for norm in NORMS
    }
    scaled_student = _get_temperature_scaled_model(student, temperature)
    for name in BASELINE_NAMES:
        baseline_key = "JSMA-Z" if name == "JSMA" else name  # on probabilities, this is JSMA-F
        spec = BASELINES[baseline_key]
        if spec.describe_unsupported_shape(image_shape):
            continue
        run_attack = (
            partial(baseline) if spec.supports_targets else partial(run_untargeted, baseline)
        )
        for source in GRADIENT_SOURCES:
            model = scaled_student if source == "divided" else student
            output = "logits" if source == "logits" else "probabilities"
            grid[GradientSourceSetting(name, spec.norm, source)] = partial(
                run_attack, baseline_key, model, output=output
            )
    return grid


def build_temperature_grid(students: Mapping[int, nn.Module]) -> ExperimentGrid[TemperatureSetting]:
    """Return C&W L2, and two baselines on softmax outputs, for `students` keyed by temperature."""
    return {
        TemperatureSetting(name, temperature): partial(attack, student)
        if name == CW_NAME
        else partial(baseline, name, student, output="probabilities")
        for temperature, student in students.items()
        for name in (CW_NAME, "JSMA-F", "FGSM")
    }


def build_norm_grid(models: Mapping[str, nn.Module]) -> ExperimentGrid[NetworkSetting]:
    """Return C&W under each norm, for `models` keyed by name."""
    return {
        NetworkSetting(name, norm): partial(attack, model, norm=norm)
        for name, model in models.items()
        for norm in NORMS
    }
