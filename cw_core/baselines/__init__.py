"""The field's standard attacks, under the same success criterion as Carlini and Wagner's."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from cw_core.baselines import deepfool, gradient_sign, jsma, lbfgs, pgd, square
from cw_core.baselines.losses import OutputKind
from cw_core.engine.problem import Candidate, Norm
from cw_core.engine.result import Result
from cw_core.engine.search.loop import Search
from cw_core.engine.search.runner import ProgressCallback, Solver, run_solver
from cw_core.engine.task import prepare_task
from cw_core.engine.validation import Images, Numbers, Targets
from cw_core.errors import InputError


class Baseline(NamedTuple):
    norm: Norm
    solve: Callable[[Search, OutputKind], Candidate]
    typical_steps: int
    output: OutputKind = "logits"  # the model output that it differentiates by default
    supports_targets: bool = True
    # Returns why the attack cannot run on images of a shape, or None if it can.
    describe_unsupported_shape: Callable[[Sequence[int]], str | None] = lambda _shape: None


_JSMA = Baseline(
    "l0", jsma.run_jsma, 200, describe_unsupported_shape=jsma.describe_unsupported_shape
)
BASELINES = {
    "L-BFGS": Baseline("l2", lbfgs.run_lbfgs, 400),
    "DeepFool": Baseline("l2", deepfool.run_deepfool, 10, supports_targets=False),
    "FGSM": Baseline("linf", gradient_sign.run_fgsm, 1),
    "BIM": Baseline("linf", gradient_sign.run_iterative_fgsm, 500),
    "PGD": Baseline("linf", pgd.run_pgd, 500),
    "PGD-L2": Baseline("l2", pgd.run_pgd, 600),
    "JSMA-Z": _JSMA,
    "JSMA-F": _JSMA._replace(output="probabilities"),
    "Square": Baseline("linf", square.run_square, 3000),
}
PAPER_NAMES = {"FGSM": "FGS", "BIM": "IGS"}  # where Carlini and Wagner's name is not the usual one
BASELINES |= {paper_name: BASELINES[name] for name, paper_name in PAPER_NAMES.items()}


def baseline(
    name: str,
    model: nn.Module,
    images: Images,
    targets: Targets = None,
    kappa: Numbers = 0.0,
    output: OutputKind | None = None,
    on_step: ProgressCallback | None = None,
    *,
    labels: Targets = None,
    reject_class: int | None = None,
    seed: int = 0,
) -> Result:
    """Run a baseline attack, and return the smallest perturbation that it finds.

    All arguments but these two are those of `attack`.

    Args:
        name: a key of `BASELINES`.
        output: "logits", "probabilities", or None for the baseline's default. With
            "probabilities", the attack differentiates the model through a float32 softmax.
    """
    if name not in BASELINES:
        raise InputError(f"name must be one of {', '.join(BASELINES)}, got {name!r}.")
    if output not in (None, "logits", "probabilities"):
        raise InputError(f'output must be "logits" or "probabilities", got {output!r}.')
    selected = BASELINES[name]
    if targets is not None and not selected.supports_targets:
        raise InputError(f"{name} is untargeted, so targets must be None, got {targets!r}.")
    start_time = time.perf_counter()
    solver = Solver(
        name,
        lambda search, _: selected.solve(search, output or selected.output),
        selected.typical_steps,
    )
    task = prepare_task(
        model, images, targets, selected.norm, kappa, seed=seed, labels=labels,
        reject_class=reject_class,
    )  # fmt: skip
    return run_solver(solver, task, on_step=on_step, start_time=start_time)
