"""Building a card's model and loading its weights."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cw_core.data.datasets import CLASS_NAMES
from cw_core.defences import DefendedModel
from cw_core.engine.model.outputs import OutputFormat, call_model
from cw_core.engine.model.wrapper import ModelWrapper
from cw_core.errors import InputError
from cw_core.models.architectures import Normalise
from cw_core.models.card_fields import disambiguate_names
from cw_core.models.cards import Card, read_imagenet_classes
from cw_core.models.checkpoints import read_state_dict
from cw_core.models.downloads import DownloadCallback, download_file, find_cached_file
from cw_core.models.exported import allow_mode_changes, is_exported
from cw_core.models.initialization import construct_with_private_rng
from cw_core.models.user_code import instantiate_architecture


class BuiltModel(NamedTuple):
    card: Card  # with `classes` filled in
    model: nn.Module  # Sequential(normalisation, network), or a DefendedModel around that
    architecture_digest: str  # of the import path, its arguments and the user's source code


class _LogitsAdapter(nn.Sequential):
    """A model whose network needs its input or output converted.

    It may return its logits in a container or not as N×classes, take another dtype than float32,
    or take one image at a time.
    """

    output_format = OutputFormat()
    input_dtype: torch.dtype | None = None

    def forward(self, images: Tensor) -> Tensor:
        normalise, network = self
        inputs = normalise(images).to(self.input_dtype)
        scores = call_model(network, inputs, self.output_format.output_index)
        return scores if scores.shape[1] > 1 else self.output_format.convert_to_logits(scores)


def compute_digest(*parts: object) -> str:
    """Return a short hash of `parts`. The letter prefix keeps it a string in spreadsheets."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            values = (part.dequantize() if part.is_quantized else part).detach().cpu().flatten()
            hasher.update(values.contiguous().view(torch.uint8).numpy().data)
        else:
            hasher.update(part if isinstance(part, bytes) else repr(part).encode())
    return "h" + hasher.hexdigest()[:10]


def has_weights_on_disk(card: Card) -> bool:
    return not card.weights.startswith("hf://") or find_cached_file(card.weights) is not None


def fetch_weights(card: Card, on_download: DownloadCallback | None = None) -> Path | None:
    """Return the path of the card's weights, downloading them if necessary.

    Return None if the architecture includes its weights.
    """
    if card.weights.startswith("hf://"):
        return download_file(card.weights, on_download)
    return card.local_weights_path


def build_model(card: Card, on_download: DownloadCallback | None = None) -> BuiltModel:
    """Build the card's model on the CPU, in evaluation mode. It maps N×C×H×W in [0, 1] to logits.

    Args:
        card: the model's description.
        on_download: receives the completed fraction, if the weights must be downloaded.
    """
    weights_path = fetch_weights(card, on_download)
    stage = f"building {card.architecture}"
    try:
        arguments = card.arguments | card.source_arguments
        network, source_code = construct_with_private_rng(
            lambda: instantiate_architecture(card.architecture, arguments, card.file.parent)
        )
        if not isinstance(network, nn.Module):
            raise InputError(f"It must return a torch.nn.Module, got {type(network).__name__}.")
        allow_mode_changes(network)
        if weights_path and not getattr(network, "has_loaded_weights", False):
            stage = f"loading {weights_path.name}"
            _load_weights(network, weights_path, card)
        stage = f"running it on an image of shape {list(card.input_size)}"
        model, class_count = _assemble_model(card, network.eval())
    except (Exception, SystemExit) as error:  # the architecture is the user's code
        cause = " ".join(str(error).split())[:400]
        is_from_hub = card.file.stem not in card.name
        prefix = card.name if is_from_hub else f"The card {card.file.name} is invalid"
        raise InputError(f"{prefix}: {stage} failed. {cause}") from error

    if card.classes and len(card.classes) != class_count:
        raise InputError(
            f"The card {card.file.name} is invalid: it names {len(card.classes)} classes, "
            f"but the network has {class_count}."
        )
    specification = json.dumps([card.architecture, card.arguments], sort_keys=True).encode()
    card = replace(card, classes=card.classes or _infer_class_names(card, class_count))
    vars(model)["class_names"] = card.classes  # labels the tables and figures of its results
    return BuiltModel(card, model, compute_digest(specification, source_code))


def _assemble_model(card: Card, network: nn.Module) -> tuple[nn.Module, int]:
    """Return `network` behind its normalisation and returning logits, and its number of classes."""
    normalise = Normalise(card.mean, card.std)
    wrapper = ModelWrapper(network, normalise(torch.zeros(1, *card.input_size)), torch.float32)
    preprocess = None
    if isinstance(network, DefendedModel) and set(card.mean) == {0} and set(card.std) == {1}:
        preprocess, network = network.preprocess, network.network  # the pages show each part
    model = nn.Sequential(normalise, network)
    is_float32 = wrapper.dtype == torch.float32
    if not (wrapper.returns_score_matrix and is_float32) or any(map(is_exported, model.modules())):
        model = _LogitsAdapter(*model)
        model.output_format = wrapper.output_format
        model.input_dtype = None if is_float32 else wrapper.dtype
    complete_model = model if preprocess is None else DefendedModel(preprocess, model)
    return complete_model.eval(), wrapper.first_logits.shape[1]


def _load_weights(network: nn.Module, file: Path, card: Card) -> None:
    state_dict = read_state_dict(file, network.state_dict().keys(), card.checkpoint_key)
    skipped_prefix = card.skip_weights or ()
    network.load_state_dict(
        {key: tensor for key, tensor in state_dict.items() if not key.startswith(skipped_prefix)}
    )


def _infer_class_names(card: Card, class_count: int) -> tuple[str, ...]:
    """Return the class names of the card's samples if there are `class_count`, or else indices.

    Subdirectories are sorted by name, as in torchvision's ImageFolder.
    """
    names = CLASS_NAMES.get(card.samples, ())
    if (directory := card.file.parent / card.samples).is_dir():
        names = disambiguate_names(sorted(path.name for path in directory.glob("[!.]*/")))
    elif card.samples == "imagenet":
        names = read_imagenet_classes()
    return names if len(names) == class_count else tuple(map(str, range(class_count)))
