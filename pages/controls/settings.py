"""The settings that the sidebar and the query parameters produce for a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from cw_core.attacks.fast.solver import count_initial_steps
from cw_core.engine.problem import Norm
from pages.controls.query_params import QueryParams
from pages.jobs.models import LoadedModel


class View(NamedTuple):
    """One of the tabs of a page."""

    label: str
    ignored_controls: tuple[str, ...] = ()  # enabled on its page, but hidden in this view
    supports_many_images: bool = False  # whether it calls `select_images`
    inline_sliders: tuple[str, ...] = ()  # "kappa" or "c", if the view's own viewer has them
    # Selected if the URL names no norm. "training" is that of the model's robust counterpart.
    initial_norm: Norm | Literal["training"] = "l2"


class ViewConfig(NamedTuple):
    """The view that the URL selects, and the sidebar controls that apply to it."""

    views: Mapping[str, View]
    view_name: str
    enabled_controls: frozenset[str]
    default_norm: Norm  # used if the norm control is disabled
    image_count: int


@dataclass(frozen=True)
class AttackSettings:
    """The values of the sidebar's controls. A disabled control has its default value."""

    params: QueryParams
    view_config: ViewConfig
    loaded_model: LoadedModel
    image: Tensor  # 1×C×H×W
    image_name: str  # as in the URL: a sample index, "black", "white" or "own"
    label: int | None  # the true class of `image`, if it has one
    logits: Tensor  # 1×classes, of `image`
    target: int | None
    target_name: str  # as in the URL: a class, "none", "random", "runner-up" or "least-likely"
    norm: Norm
    kappa: float
    c: float | None
    solver: str
    mask: Tensor | None  # H×W booleans: the pixels that the attack may change

    @property
    def view(self) -> str:
        return self.view_config.view_name

    @property
    def model(self) -> nn.Module:
        return self.loaded_model.model

    @property
    def classes(self) -> Sequence[str]:
        return self.loaded_model.card.classes

    @property
    def typical_step_count(self) -> int:
        """The step count of one fast attack that needs no restarts."""
        return count_initial_steps(self.norm, self.image.shape)

    @property
    def attack_kwargs(self) -> dict[str, Any]:
        """The arguments of `attack` that follow the model and the image."""
        kwargs: dict[str, Any] = {
            "targets": self.target,
            "norm": self.norm,
            "kappa": self.kappa,
            "c": self.c,
            "solver": self.solver,
        }
        if self.mask is not None:
            kwargs["mask"] = self.mask
        if self.target is None and self.label is not None:
            kwargs["labels"] = self.label
        return kwargs
