"""Example attacks, and the default parameters for an empty query string."""

from collections.abc import Mapping

import streamlit as st

from cw_core.models.building import has_weights_on_disk
from cw_core.models.cards import Card
from cw_core.models.registry import get_app_model_names

# Each κ is a margin that gives the target class a probability of at least 99%.
EXAMPLES = {
    "Espresso into toaster": {
        "model": "imagenet-mobilenet",
        "image": "1",
        "target": "859",
        "kappa": "9",
    },
    "Cat into truck": {"model": "cifar10", "image": "0", "target": "9", "kappa": "7"},
    "7 into 3": {"model": "mnist", "image": "0", "target": "3", "kappa": "7"},
    "Ship into bird, in few pixels": {
        "model": "cifar10",
        "image": "1",
        "target": "2",
        "norm": "l0",
        "kappa": "7",
    },
}


def find_available_examples(cards: Mapping[str, Card]) -> dict[str, dict[str, str]]:
    """Return the query parameters of the examples that need no download, by label."""
    return {
        label: dict(params)
        for label, params in EXAMPLES.items()
        if params["model"] in cards and has_weights_on_disk(cards[params["model"]])
    }


def get_default_params(page_name: str, cards: Mapping[str, Card]) -> dict[str, str]:
    """Return the parameters to use when the query string is empty.

    They select the operator's first model if there is one, or else, on the Attack page, the first
    available example.
    """
    if model_names := [name for name in get_app_model_names() if name in cards]:
        return {"model": model_names[0]}
    return next(iter(find_available_examples(cards).values()), {}) if page_name == "attack" else {}


def render_example_links(cards: Mapping[str, Card]) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall", key="examples"):
        st.caption("Examples", width="content")
        for label, params in find_available_examples(cards).items():
            st.page_link("app.py", label=label, query_params=params)
