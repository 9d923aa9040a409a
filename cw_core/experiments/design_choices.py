"""Ablate the paper's objective, box constraint, optimiser and L∞ penalty."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from cw_core import size_policy
from cw_core.attacks.api import attack
from cw_core.attacks.fixed_c import create_fixed_c_settings
from cw_core.attacks.paper.boxes import BOXES
from cw_core.attacks.paper.descent import minimise_loss
from cw_core.attacks.paper.linf import halve_learning_rate
from cw_core.attacks.paper.objectives import OBJECTIVES
from cw_core.attacks.paper.settings import Paper
from cw_core.engine.problem import Candidate
from cw_core.engine.result import Result
from cw_core.engine.search.loop import Search
from cw_core.engine.search.runner import ProgressCallback, Solver, run_solver
from cw_core.engine.task import enable_autograd, prepare_task
from cw_core.engine.validation import Targets, validate_c
from cw_core.errors import InputError
from cw_core.experiments.probing import ResultProbe
from cw_core.experiments.trials import ExperimentGrid

RESTART_COUNT = 3
type LinfPenalty = Literal["largest", "tau"]  # ‖δ‖∞ itself, or the paper's Σ(|δᵢ| − τ)⁺


class VariantSetting(NamedTuple):
    """One cell of the paper's Table III. The field names are CSV columns."""

    objective: str
    box: str


class OptimiserSetting(NamedTuple):
    """The field names are CSV columns."""

    optimiser: str
    starts: int = 1  # one more than the number of random restarts


@dataclass(frozen=True)
class ObjectiveCurves:
    """The value and the gradient's L2 norm of each objective, by name, at each x + α·δ."""

    alphas: Tensor
    values: dict[str, Tensor]
    gradient_norms: dict[str, Tensor]


@enable_autograd()
def compute_objective_curves(model: nn.Module, result: Result) -> ObjectiveCurves:
    """Evaluate f1 to f7 along δ, for a targeted attack on one image.

    α stops just short of 1, where the hinge losses and their gradients become zero.
    """
    if result.targets is None:
        raise InputError("result.targets must be set for the objectives f1 to f7, got None.")
    probe = ResultProbe.from_result(model, result)
    point_count = size_policy.OBJECTIVE_PATH_POINT_COUNT.select(result.original.shape)
    alphas = torch.linspace(0, 0.98, point_count)
    images = probe.interpolate_images(alphas)
    problem, logits = probe.repeat_problem(point_count), probe.compute_logits(images)
    functions = [objective.f for objective in OBJECTIVES.values()]
    values = [function(problem, logits)[:, 0].cpu() for function in functions]
    gradient_norms = probe.compute_gradient_norms(images, *functions)
    return ObjectiveCurves(
        alphas,
        dict(zip(OBJECTIVES, values, strict=True)),
        dict(zip(OBJECTIVES, gradient_norms, strict=True)),
    )


def build_lecture_config(images: Tensor) -> Paper:
    """Return solver settings that are fast enough for a lecture. c can grow from 0.01 to 10⁹."""
    step_count = size_policy.LECTURE_STEP_COUNT.select(images.shape)
    # An Adam step has about the same L2 norm at any image size.
    learning_rate = min(0.05, 1.4 / images[0].numel() ** 0.5)
    return Paper(step_count, learning_rate, first_c=0.01, searches=12)


def build_variant_grid(model: nn.Module, config: Paper) -> ExperimentGrid[VariantSetting]:
    """Return the paper's Table III: `config` with every objective and box constraint."""

    def configure_solver(objective: str, box: str) -> Paper:
        # The tanh box has a slope of at most 1/2, so this equalises the largest step in pixels.
        learning_rate = config.learning_rate / (1 if box == "tanh" else 2)
        return replace(config, objective=objective, box=box, learning_rate=learning_rate)

    return {
        VariantSetting(name, box): partial(attack, model, solver=configure_solver(name, box))
        for name in OBJECTIVES
        for box in BOXES
    }


def build_optimiser_grid(model: nn.Module, config: Paper) -> ExperimentGrid[OptimiserSetting]:
    """Return `config` with each optimiser, and with Adam plus random restarts.

    All use the projected box, because under tanh only Adam can move a saturated pixel.
    """
    base_config = replace(config, box="projected", searches=8, learning_rate=0.01)
    settings = [OptimiserSetting(name) for name in ("plain", "momentum", "adam")]
    settings.append(OptimiserSetting("adam", 1 + RESTART_COUNT))
    return {
        setting: partial(
            attack,
            model,
            solver=replace(base_config, optimiser=setting.optimiser, restarts=setting.starts - 1),
        )
        for setting in settings
    }


def build_linf_penalty_grid(model: nn.Module, c: float) -> ExperimentGrid[LinfPenalty]:
    """Return the naive L∞ attack and the paper's τ penalty, at the same `c` and learning rate."""
    return {
        "largest": partial(run_naive_linf, model, c=c),
        "tau": partial(attack, model, norm="linf", c=c),
    }


def _compute_naive_loss(delta: Tensor, f: Tensor, c: Tensor, _tau: Tensor) -> Tensor:
    return c * f + delta.abs().max(1, keepdim=True).values


def run_naive_linf(
    model: nn.Module,
    images: Tensor,
    targets: Targets,
    c: float,
    on_step: ProgressCallback | None = None,
    labels: Targets = None,
) -> Result:
    """Minimise c·f(x + δ) + ‖δ‖∞ directly. The parameters are those of `attack`."""
    base_config = halve_learning_rate(create_fixed_c_settings(images))
    config = replace(base_config, steps=3 * base_config.steps)

    def solve(search: Search, fixed_c: Tensor) -> Candidate:
        _, best = minimise_loss(search, config, _compute_naive_loss, search.problem.x, fixed_c)
        return best

    task = prepare_task(model, images, targets, "linf", labels=labels)
    solver = Solver("naive", solve, config.steps)
    return run_solver(solver, task, validate_c(c, len(images)), on_step)
