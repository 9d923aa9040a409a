"""Model cards: the JSON files that describe a model's architecture, weights and input."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from cw_core.data.datasets import IMAGE_SHAPES
from cw_core.data.input_format import ImageTransform, InputFormat
from cw_core.errors import InputError
from cw_core.locations import PRETRAINED
from cw_core.models.card_fields import WEIGHTS_INCLUDED, validate_card_fields
from cw_core.models.user_code import find_local_modules


@dataclass(frozen=True)
class Card:
    name: str  # the argument of `load_model`
    file: Path
    architecture: str  # import path of a function or class that builds the network
    weights: str  # a relative path, hf://OWNER/REPOSITORY[@REVISION]/FILE, or WEIGHTS_INCLUDED
    input_size: tuple[int, int, int]  # channels, height, width
    samples: str  # a bundled dataset, or the relative path of a directory or .npz file
    classes: tuple[str, ...] = ()  # if empty, `build_model` infers them
    arguments: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    resize: int | tuple[int, int] | None = None  # see InputFormat
    interpolation: str = "lanczos"
    crop: str = "round"
    description: str = ""
    accuracy: float | None = None
    logit_scale: float | None = None  # of the app's κ and c ranges; None estimates it
    checkpoint_key: str | None = None  # selects one of several state dicts in a checkpoint
    skip_weights: str | None = None  # prefix of stored tensors that the architecture lacks
    teacher: str | None = None  # weights of a distilled network's teacher
    training: dict[str, Any] = field(default_factory=dict)
    # The remaining fields are set for hub models only, and are not part of the JSON schema.
    transform: ImageTransform | None = None  # see InputFormat
    source_arguments: dict[str, Any] = field(default_factory=dict)  # omitted from the digest

    @property
    def input_format(self) -> InputFormat:
        is_digit = self.samples == "mnist" and self.input_size == IMAGE_SHAPES["mnist"]
        return InputFormat(
            self.input_size, is_digit, self.resize, self.interpolation, self.crop, self.transform
        )

    @property
    def local_weights_path(self) -> Path | None:
        """The weights file, or None if the weights come from the hub or the architecture."""
        is_local = self.weights != WEIGHTS_INCLUDED and not self.weights.startswith("hf://")
        return self.file.parent / self.weights if is_local else None


def read_card(file: Path, name: str | None = None) -> Card:
    """Read and validate the card in `file`. The model's `name` defaults to the file's stem."""
    try:
        card = _parse_card(name or file.stem, file, file.read_bytes())
        if card.local_weights_path and not card.local_weights_path.is_file():
            raise InputError(f'"weights" is {card.weights}, which is not in its directory.')
    except (OSError, ValueError) as error:
        raise InputError(f"The card {file.name} is invalid: {error}") from error
    return card


@lru_cache(maxsize=256)
def _parse_card(name: str, file: Path, contents: bytes) -> Card:
    return Card(name, file, **validate_card_fields(json.loads(contents)))


def read_imagenet_classes() -> tuple[str, ...]:
    """Return ImageNet's 1,000 class names, from a bundled card."""
    return read_card(PRETRAINED / "imagenet-resnet18.json").classes


def get_card_version(card: Card) -> tuple[object, ...]:
    """Return a cache key that changes with the card, its weights or its local modules.

    It uses file metadata only, and reads no file.
    """
    directory = card.file.parent
    files = [card.file, card.local_weights_path, card.teacher and directory / card.teacher]
    files += find_local_modules(card.architecture, directory)
    stats = (file.stat() for file in files if file and file.exists())
    return card.name, *(
        (stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size, stat.st_ino) for stat in stats
    )
