"""The peers, which are other libraries' attacks, and the scoring of their results."""

import json
import math
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import Mock

import torch
from torch import Tensor

from benchmarks.workloads import Workload
from cw_core.engine.problem import Norm
from cw_core.engine.search.quantization import quantize_and_repair
from cw_core.engine.task import prepare_task
from cw_core.size_policy import BySize

type Hyperparameters = dict[str, float]
type PeerFunction = Callable[..., Tensor]  # (workload, step_count, **hyperparameters) → images

SETTINGS_PATH = Path(__file__).with_name("peer_settings.json")
ARE_INSTALLED = bool(find_spec("adv_lib") and find_spec("foolbox"))
PEER_STEP_BUDGETS = BySize[tuple[int, ...]]((100, 1000), (100, 1000), (100,))
sys.modules.setdefault("visdom", Mock())  # adv-lib imports it for plots, which are never drawn


class Peer(NamedTuple):
    name: str
    norm: Norm
    function: PeerFunction
    search_space: tuple[Hyperparameters, ...] = ({},)  # `tune_peers` selects one
    supports_targets: bool = True

    def format_settings_key(self, workload: Workload, step_count: int) -> str:
        return f"{workload.model_name}, {self.norm}, {self.name}, {step_count}"

    def run_attack(self, workload: Workload, step_count: int) -> Tensor:
        """Return N×C×H×W images, found with the tuned hyperparameters or else the first ones."""
        key = self.format_settings_key(workload, step_count)
        hyperparameters = _load_tuned_settings().get(key, self.search_space[0])
        return self.function(workload, step_count, **hyperparameters)


@cache
def _load_tuned_settings() -> dict[str, Hyperparameters]:
    return json.loads(SETTINGS_PATH.read_bytes())["settings"]  # type: ignore[no-any-return]


def wrap_adv_lib(
    function_name: str, steps_parameter: str, can_quantize: bool = False, **fixed_kwargs: Any
) -> PeerFunction:
    """Return an attack of adversarial-library, which is imported on the first call.

    Args:
        steps_parameter: the attack's name for its step count.
        can_quantize: whether it has a `levels` parameter, which is set except on MNIST.
    """

    def run_attack(workload: Workload, step_count: int, **kwargs: Any) -> Any:
        from adv_lib import attacks

        kwargs |= {steps_parameter: step_count, "targeted": workload.is_targeted, **fixed_kwargs}
        if can_quantize:
            kwargs["levels"] = None if _is_mnist(workload) else 256
        function = getattr(attacks, function_name)
        return function(workload.model, workload.images, workload.classes, **kwargs).detach()

    return run_attack


def wrap_foolbox(class_name: str, **constructor_kwargs: Any) -> PeerFunction:
    """Return an attack of Foolbox, which is imported on the first call."""

    def run_attack(workload: Workload, step_count: int, **kwargs: Any) -> Any:
        import foolbox

        model = foolbox.PyTorchModel(workload.model, (0, 1), device=workload.images.device)
        criterion = (
            foolbox.TargetedMisclassification if workload.is_targeted else foolbox.Misclassification
        )
        attack = getattr(foolbox.attacks, class_name)(steps=step_count, **constructor_kwargs)
        return attack.run(model, workload.images, criterion(workload.classes), **kwargs)

    return run_attack


def _is_mnist(workload: Workload) -> bool:
    return "mnist" in workload.model_name


FOOLBOX_CW = Peer("Foolbox C&W", "l2", wrap_foolbox("L2CarliniWagnerAttack", binary_search_steps=9))
ADV_LIB_CW = Peer("adv-lib C&W", "l2", wrap_adv_lib("carlini_wagner_l2", "max_iterations"))
ADV_LIB_CW_LINF = Peer("adv-lib C&W", "linf", wrap_adv_lib("carlini_wagner_linf", "max_iterations"))

_FMN_SPACE: tuple[Hyperparameters, ...] = ({}, {"γ_init": 0.3}, {"α_init": 8, "γ_init": 0.3})
_ALMA_SPACE = tuple(
    {"α": alpha, "init_lr_distance": distance}
    for alpha, distance in ((0.5, 0.1), (0.5, 1), (0.9, 0.3))
)
_PDPGD_SPACE = tuple(
    {"primal_lr": learning_rate, "dual_ratio_init": ratio}
    for learning_rate, ratio in ((0.1, 0.01), (0.1, 1), (0.01, 1))
)
# The minimum-norm attacks that were published after C&W.
LATER_ATTACKS = (
    Peer("DDN", "l2", wrap_adv_lib("ddn", "steps", can_quantize=True), ({}, {"init_norm": 3})),
    Peer("FMN", "l2", wrap_adv_lib("fmn", "steps", norm=2), _FMN_SPACE),
    Peer("FMN", "linf", wrap_adv_lib("fmn", "steps", norm=math.inf), _FMN_SPACE),
    Peer("FMN", "l0", wrap_adv_lib("fmn", "steps", norm=0), _FMN_SPACE),
    Peer("ALMA", "l2", wrap_adv_lib("alma", "num_steps", can_quantize=True), _ALMA_SPACE),
    Peer("PDPGD", "l2", wrap_adv_lib("pdpgd", "num_steps", norm=2), _PDPGD_SPACE),
    Peer("PDPGD", "linf", wrap_adv_lib("pdpgd", "num_steps", norm=math.inf), _PDPGD_SPACE),
    Peer(
        "PDPGD",
        "l0",
        wrap_adv_lib("pdpgd", "num_steps", norm=0, proximal_operator=23),
        ({"primal_lr": 0.1}, {"primal_lr": 0.7}),
    ),
    Peer("σ-zero", "l0", wrap_adv_lib("sigma_zero", "num_steps"), supports_targets=False),
)


def score_images(workload: Workload, norm: Norm, adversarial: Tensor) -> Tensor:
    """Return the distance of each of a peer's N×C×H×W images, or NaN where it failed.

    On MNIST the distance is that of the unquantised image (under L∞, rounded up to a multiple of
    1/255). Elsewhere the image gets the engine's quantisation and repair, which is not timed.
    """
    network, problem, *_ = prepare_task(workload.model, workload.images, workload.targets, norm)
    images = adversarial.flatten(1)
    with torch.no_grad():  # a peer stops on the decision boundary, so its own logits count too
        logits = workload.model(adversarial), network.compute_logits(images)
        margins = [problem.compute_margin(each) for each in logits]
    is_success = torch.maximum(*margins) > -problem.success_margin
    if not _is_mnist(workload):
        margin = problem.success_margin * 1e-3
        relaxed_problem = problem._replace(success_margin=margin, target_margin=margin)
        images = quantize_and_repair(network, relaxed_problem, images, is_success)
        is_success = problem.compute_margin(network.compute_logits(images)) > 0
    distance = problem.compute_distance(images)
    if norm == "linf":
        distance = (255 * distance - 1e-3).ceil() / 255
    return distance.where(is_success, math.nan).flatten().cpu()
