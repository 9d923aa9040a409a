"""Finding model cards: the bundled ones, the user's, and those generated for hub models."""

import json
import os
import re
from functools import lru_cache
from pathlib import Path

from cw_core.errors import InputError
from cw_core.locations import PRETRAINED
from cw_core.models.card_fields import reject_unsupported_format
from cw_core.models.cards import Card, read_card
lazy from cw_core.models.hub_models import create_hub_card

# The environment variable that passes the app's --model values to its pages, one per line.
APP_MODELS_VARIABLE = "CW_APP_MODELS"
# A name with one of these suffixes is a path, even if it looks like OWNER/REPOSITORY.
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".th", ".tar", ".ckpt", ".bin", ".py")
_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")


def get_app_model_names() -> list[str]:
    """Return the models that the app was started with. The first is its default."""
    return os.environ.get(APP_MODELS_VARIABLE, "").splitlines()


def find_cards() -> tuple[dict[str, Card], list[str]]:
    """Return the valid cards by name, and an error message for each invalid one.

    It searches the bundled cards, the directory `CW_MODELS`, and `get_app_model_names()`. No other
    hub model is included.
    """
    cards: dict[str, Card] = {}
    errors = []
    files = sorted(PRETRAINED.glob("*.json"), key=_get_sort_key)
    if user_directory := os.environ.get("CW_MODELS"):
        user_files = sorted(Path(user_directory).expanduser().resolve().glob("*.[jJ][sS][oO][nN]"))
        files += [file for file in user_files if not file.name.startswith(".")]
        if not user_files:
            errors.append(f"CW_MODELS must be a directory with .json cards, got {user_directory}.")
    for file in files:
        try:
            if file.stem in cards:
                raise InputError(f"The card {file.name} has the name of another model. Rename it.")
            cards[file.stem] = read_card(file)
        except InputError as error:
            errors.append(str(error))
    for name in get_app_model_names():
        try:
            if name not in cards and (card := _find_external_card(name)):
                cards[name] = card
        except InputError as error:
            errors.append(str(error))
    return cards, errors


def _get_sort_key(file: Path) -> tuple[bool, list[str]]:
    """Sort MNIST models first, and distillation temperatures numerically."""
    parts = [part.zfill(3) if part.isdigit() else part for part in file.stem.split("-")]
    return parts[0] != "mnist", parts


def list_models() -> list[str]:
    """Return the names of the bundled models and of those in `CW_MODELS`."""
    return list(find_cards()[0])


def load_card(name: str | os.PathLike[str]) -> Card:
    """Return the card for a name from `list_models`, a card's path, or a hub OWNER/REPOSITORY."""
    name, (cards, errors) = str(name), find_cards()
    if card := cards.get(name) or _find_external_card(name):
        return card
    choices = f"Choose from: {', '.join(cards)}; a card’s path; or OWNER/REPOSITORY on the hub."
    raise InputError(" ".join([f"There is no model {name!r}.", choices, *errors]))


def _find_external_card(name: str) -> Card | None:
    """Interpret `name` as a card's path, with or without its suffix, or as a hub repository."""
    path = Path(name).expanduser()
    if path.suffix.lower() == ".json":
        if not path.is_file():
            raise InputError(f"There is no card {name}.")
        return read_card(path.absolute(), name)
    if (card_path := Path(f"{path}.json")).is_file():
        return read_card(card_path.absolute(), name)
    reject_unsupported_format(name)
    if path.is_file() or name.lower().endswith(_FILE_SUFFIXES):
        raise InputError(_format_missing_card_error(path))
    if _HUB_NAME_PATTERN.fullmatch(name) and not path.exists():
        return _load_hub_card(name)
    return None


@lru_cache
def _load_hub_card(name: str) -> Card:
    return create_hub_card(name)


def _format_missing_card_error(path: Path) -> str:
    """Explain that the weights or source file at `path` needs a card, and give an example."""
    is_source_file = path.suffix == ".py"
    example = {
        "architecture": f"{path.stem if is_source_file else 'model'}.Net",
        "weights": "net.pt" if is_source_file else path.name,
        "input_size": [1, 28, 28],
        "mean": 0.1307,
        "std": 0.3081,
        "samples": "mnist",
    }
    card_path = path.with_suffix(".json")
    if card_path.exists():
        return f"{path.name} is not a complete model. Pass its card, {card_path}, instead."
    module = "that file" if is_source_file else "model.py, in the card's directory"
    return (
        f"{path.name} does not specify an architecture, its weights and its input. Save a card as "
        f"{card_path}, with your own values, and pass that as the model:\n\n"
        f"  {json.dumps(example)}\n\n"
        f"Here the class Net is in {module}. "
        "Or, in Python, call cw_core.explore(model, images), which needs no card."
    )
