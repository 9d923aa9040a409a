"""The public `attack` function."""

import time
from dataclasses import replace

from torch import nn

from cw_core.attacks.fast.solver import create_fast_solver
from cw_core.attacks.fast.tuning import DEFAULT_STOPPING, NAIVE_STOPPING
from cw_core.attacks.fixed_c import FIXED_C_DESCENT_COUNTS, create_fixed_c_settings
from cw_core.attacks.paper import l0, l2, linf
from cw_core.attacks.paper.objectives import UNTARGETED_OBJECTIVES
from cw_core.attacks.paper.settings import Paper
from cw_core.engine.problem import Norm
from cw_core.engine.result import Result
from cw_core.engine.search.runner import ProgressCallback, Solver, run_solver
from cw_core.engine.task import prepare_task
from cw_core.engine.validation import Images, Mask, Numbers, Targets, validate_c, validate_integer
from cw_core.errors import InputError

SOLVER_VERSION = 9  # increment whenever the results of a solver or baseline change
_PAPER_SOLVERS = {"l0": l0.solve_l0, "l2": l2.solve_l2, "linf": linf.solve_linf}


def attack(
    model: nn.Module,
    images: Images,
    targets: Targets = None,
    norm: Norm = "l2",
    kappa: Numbers = 0.0,
    c: Numbers | None = None,
    solver: str | Paper = "fast",
    steps: int | None = None,
    seed: int = 0,
    on_step: ProgressCallback | None = None,
    *,
    mask: Mask = None,
    adaptive: bool = True,
    labels: Targets = None,
    reject_class: int | None = None,
) -> Result:
    """Find the nearest 8-bit images that `model` classifies as `targets`.

    Args:
        model: maps float N×C×H×W in [0, 1] to logits. It is left unchanged.
        images: N×C×H×W, as floats in [0, 1] or bytes, in a tensor or a NumPy array.
        targets: one class, one per image, or None for any class but the label or the prediction.
        norm: "l2", "l0" (number of changed pixels) or "linf".
        kappa: the logit margin that the new class must reach; one value, or one per image.
        c: None searches for c. A number, or one per image, runs the paper's descent at that c,
            with a reduced step budget unless `solver` is a `Paper`.
        solver: "fast", "paper", or the paper's with other settings, as in `Paper(restarts=3)`.
        steps: the fast solver's total step budget, or that of each of the paper's descents.
            With None, the fast solver applies early stopping to each image.
        seed: seeds the random restarts, and the samples of a stochastic model.
        on_step: receives a `Progress` every few steps. An exception raised in it stops the attack.
        mask: the pixels that may change, as booleans of shape H×W or N×H×W, or as the
            HEIGHTxWIDTH-DATA text that the app's links contain.
        adaptive: True counters gradient masking with BPDA, EOT and surrogate gradients. False
            uses the model's own gradient, even if it is masked.
        labels: the true classes, which an untargeted attack leaves. A misclassified image is then
            already a success. The default is the predictions.
        reject_class: the class by which a detector rejects an image. It never counts as a success.

    Raises:
        InputError: if an argument, or the model, is not as described.
    """
    start_time = time.perf_counter()
    if not isinstance(solver, Paper) and solver not in ("fast", "paper"):
        raise InputError(f'solver must be "fast", "paper" or a Paper(...), got {solver!r}.')
    if on_step is not None and not callable(on_step):
        raise InputError(f"on_step must be a function or None, got {on_step!r}.")
    steps = None if steps is None else validate_integer("steps", steps)
    task = prepare_task(
        model, images, targets, norm, kappa, mask=mask, seed=seed, adaptive=adaptive,
        labels=labels, reject_class=reject_class,
    )  # fmt: skip
    image_shape = task.network.image_shape

    if solver == "fast" and c is None:
        stopping = DEFAULT_STOPPING if adaptive else NAIVE_STOPPING
        selected_solver = create_fast_solver(norm, image_shape, steps, stopping)
    else:
        if not isinstance(solver, Paper):
            solver = (
                Paper()
                if c is None
                else create_fixed_c_settings(task.problem.x.view(-1, *image_shape))
            )
            solver = replace(solver, patience=0) if steps else solver  # `steps` is exact
        settings = replace(solver, steps=steps or solver.steps)
        if targets is None and settings.objective not in UNTARGETED_OBJECTIVES:
            raise InputError(
                f"objective {settings.objective!r} needs a target, got targets=None. "
                f"Pass targets, or use {' or '.join(UNTARGETED_OBJECTIVES)}."
            )
        selected_solver = _create_paper_solver(norm, settings, is_c_fixed=c is not None)
    return run_solver(selected_solver, task, validate_c(c, len(images)), on_step, start_time)


def _create_paper_solver(norm: Norm, settings: Paper, is_c_fixed: bool) -> Solver:
    if settings.restarts and norm != "l2":
        raise InputError(f'restarts={settings.restarts} requires norm="l2", got {norm!r}.')
    search_descent_counts = {"l2": settings.searches, "linf": 25, "l0": 40}  # typical values
    descent_count = FIXED_C_DESCENT_COUNTS[norm] if is_c_fixed else search_descent_counts[norm]
    return Solver(
        "fixed c" if is_c_fixed else "paper",
        lambda search, c: _PAPER_SOLVERS[norm](search, settings, c if is_c_fixed else None),
        descent_count * (1 + settings.restarts) * settings.steps,
    )
