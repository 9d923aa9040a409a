"""Input preprocessing defences, and `defend`, which puts them in front of a model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from cw_core.defences.adapters import apply_defence
from cw_core.defences.imported import import_defence, is_import_path
from cw_core.defences.named import DEFENCES, NamedDefence, parse_defence
from cw_core.errors import InputError

__all__ = ["DEFENCES", "DefendedModel", "defend"]

type Defence = str | Callable[..., Any]


class DefendedModel(nn.Module):
    """The composition `network(preprocess(images))`."""

    def __init__(self, preprocess: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.preprocess, self.network = preprocess, network
        self.training = network.training

    def forward(self, images: Tensor) -> Any:
        return self.network(self.preprocess(images))


class FunctionDefence(nn.Module):
    """A user's defence. `import_path` is empty unless it was selected by one."""

    def __init__(self, function: Callable[..., Any], import_path: str = "") -> None:
        super().__init__()
        self.function, self.import_path = function, import_path

    def forward(self, images: Tensor) -> Tensor:
        return apply_defence(self.function, images)

    def extra_repr(self) -> str:
        return self.import_path


def create_defence_layer(defence: Defence) -> NamedDefence | FunctionDefence:
    """Return the layer for one argument of `defend`.

    A string may import a module, so parse untrusted text with `parse_defence` instead.
    """
    if isinstance(defence, NamedDefence | FunctionDefence):
        return defence
    if isinstance(defence, str):
        if is_import_path(defence):
            return FunctionDefence(import_defence(defence), defence)
        return parse_defence(defence)
    if not callable(defence):
        raise InputError(
            f'A defence must be a name, such as "jpeg:50", or a function, got {defence!r}.'
        )
    return FunctionDefence(defence)


def defend(model: nn.Module, *defences: Defence) -> DefendedModel:
    """Return a model that applies `defences` in order, and then `model`, whose weights it shares.

    Args:
        model: maps N×C×H×W images in [0, 1] to logits.
        defences: each is a name with a strength, such as "jpeg:50", a function from images to
            images, the import path of one, such as "module.function", or a list of those.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            "model must be a torch.nn.Module, such as load_model(name) returns, "
            f"got {type(model).__name__}."
        )
    layers: list[nn.Module] = []
    for argument in defences:
        for defence in argument if isinstance(argument, list | tuple) else [argument]:
            layers.append(create_defence_layer(defence))
    if isinstance(model, DefendedModel):
        layers, model = [*layers, model.preprocess], model.network
    return DefendedModel(nn.Sequential(*layers), model)
