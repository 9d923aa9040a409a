"""Select the network, and approve the download of its weights."""

from collections.abc import Mapping

import streamlit as st

from cw_core.display.quantities import format_percent
from cw_core.models.cards import Card
from pages.controls.image_input import BLANK_IMAGE_VALUES
from pages.controls.query_params import (
    DEFAULT_MODEL,
    QueryParams,
    get_current_params,
    make_choice_parser,
    update_params,
)
from pages.controls.targets import TARGET_MODES
from pages.jobs.models import approve_download, is_bundled, is_loadable
from pages.rendering import render_text

_DATASET_NAMES = {"mnist": "MNIST", "cifar10": "CIFAR-10", "imagenet": "ImageNet"}
_ARCHITECTURE_NAMES = {
    "mobilenet": "MobileNetV3",
    "resnet18": "ResNet-18",
    "inception": "Inception v3",
}
_PAPER_TEMPERATURE = 100
_DATASET_INDEPENDENT_VALUES = {"image": ("own", *BLANK_IMAGE_VALUES), "target": (*TARGET_MODES,)}


def describe_network(card: Card) -> str:
    """Return a few words on a bundled network's data and training, or else the card's name."""
    if not is_bundled(card):
        return card.name
    dataset, training = _DATASET_NAMES[card.samples], card.training
    if not training:
        architecture = card.name.partition("-")[2]
        return f"{dataset} photos, {_ARCHITECTURE_NAMES.get(architecture, architecture)}"
    if half := training.get("half"):
        return f"{dataset}, {half} half{', distilled' if card.teacher else ' of the data'}"
    if card.teacher:
        return f"{dataset}, distilled at T = {training['temperature']}"
    if training.get("epsilon"):
        return f"{dataset}, adversarially trained"
    return f"{dataset} {'digits' if card.input_format.is_digit else 'photos'}, no defence"


def _rank_network(card: Card) -> int:
    """Rank the operator's networks first, then the main ones, the halves and the other students."""
    if not is_bundled(card):
        return 0
    if card.training.get("temperature") not in (None, _PAPER_TEMPERATURE):
        return 4
    if card.training.get("half"):
        return 3
    return 2 if card.teacher or card.training.get("epsilon") else 1


def select_model(params: QueryParams, cards: Mapping[str, Card]) -> Card:
    """Render the model control, and return the selected card."""
    card = cards[params.read_value("model", make_choice_parser(cards), DEFAULT_MODEL)]

    def reset_dependent_params(model_name: str) -> None:
        """Clear a student that the new model overrides, and indices into another data set."""
        if cards[model_name].teacher:
            update_params(training=None)
        if (cards[model_name].samples, cards[model_name].classes) != (card.samples, card.classes):
            for name, valid_values in _DATASET_INDEPENDENT_VALUES.items():
                if get_current_params().get(name) not in valid_values:
                    update_params(**{name: None})

    labels = {
        option.name: describe_network(option)
        for option in sorted(cards.values(), key=_rank_network)
    }
    accuracy_text = f", {format_percent(card.accuracy)} accurate" if card.accuracy else ""
    render_text(f"Network: {card.name}{accuracy_text}", "label")
    st.selectbox(
        "Network",
        list(labels),
        format_func=labels.__getitem__,
        label_visibility="collapsed",
        **params.bind_widget("model", card.name, reset_dependent_params),
    )
    return card


def confirm_download(card: Card) -> bool:
    """Return whether `card` can be loaded. If not, render a button that approves its download."""
    if is_loadable(card):
        return True
    render_text(f"The weights of {card.name} are not on this machine yet.", "notice")
    label = "Download them from huggingface.co"
    st.button(label, type="primary", on_click=approve_download, args=(card,))
    return False
