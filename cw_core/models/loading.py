"""Loading a model by name."""

import contextlib
import os
import warnings
from dataclasses import replace

from torch import nn

from cw_core.errors import InputError
from cw_core.locations import PRETRAINED
from cw_core.models.accuracy import measure_accuracy
from cw_core.models.building import build_model
from cw_core.models.downloads import DownloadCallback
from cw_core.models.inputs import open_samples
from cw_core.models.registry import load_card


def load_model(
    name: str | os.PathLike[str], on_download: DownloadCallback | None = None
) -> nn.Module:
    """Return a model on the CPU, in evaluation mode, that maps N×C×H×W in [0, 1] to logits.

    Warn if a model with the user's own weights has a suspiciously low accuracy on its samples.

    Args:
        name: a name from `list_models`, a card's path, or OWNER/REPOSITORY on Hugging Face.
        on_download: receives the completed fraction, if the weights must be downloaded.
    """
    card, model, _ = build_model(load_card(name), on_download)
    if card.local_weights_path and card.file.parent != PRETRAINED:
        with contextlib.suppress(InputError):  # a model is usable without its samples
            accuracy = measure_accuracy(card, model, open_samples(card))
            if accuracy.is_suspiciously_low:
                warnings.warn(accuracy.summary, stacklevel=2)
    return model


def load_teacher(name: str) -> nn.Module:
    """Return the network whose soft labels trained the distilled model `name`."""
    card = load_card(name)
    if not card.teacher:
        raise InputError(f"{name} is not distilled, so it has no teacher.")
    return build_model(replace(card, weights=card.teacher)).model
