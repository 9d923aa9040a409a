"""Select the target class."""

import streamlit as st
from torch import Tensor

from cw_core.errors import InputError
from cw_core.experiments.targets import RANKED_TARGETS, sample_targets, select_ranked_class
from pages.controls.query_params import QueryParams
from pages.jobs.models import LoadedModel

# The labels of the values of the `target` parameter that are not a class index.
TARGET_MODES = {
    "none": "any other class",
    "random": "a random other class",
    "runner-up": "the runner-up class",
    "least-likely": "the least likely class",
}


def select_target(
    params: QueryParams, loaded_model: LoadedModel, is_enabled: bool, has_many_images: bool
) -> str:
    """Render the target control. Return the `target` parameter, or "none" if it is hidden."""
    class_names = loaded_model.card.classes
    class_count = len(class_names)
    options = TARGET_MODES | {str(index): name for index, name in enumerate(class_names)}

    def parse_target_name(text: str) -> str:
        if text not in options:
            modes = ", ".join(TARGET_MODES)
            raise InputError(f"it must be {modes} or a class up to {class_count - 1}")
        return text

    default_class = (int(loaded_model.samples.labels[0]) + class_count // 2) % class_count
    default = "random" if has_many_images else str(default_class)
    target_name = params.read_value("target", parse_target_name, default)
    if not is_enabled:
        return "none"
    st.selectbox(
        "Target class",
        list(options),
        format_func=options.__getitem__,
        **params.bind_widget("target", target_name, options=options),
    )
    return target_name


def resolve_target(target_name: str, logits: Tensor, seed: int) -> int | None:
    """Return the target class of one image, or None for an untargeted attack.

    Args:
        target_name: a class index as text, or a key of `TARGET_MODES`.
        logits: of that image, with or without a batch dimension.
        seed: determines the class if `target_name` is "random".
    """
    if target_name == "random":
        return int(sample_targets(logits.view(1, -1), [seed]))
    if target_name in RANKED_TARGETS:
        return select_ranked_class(target_name, logits)
    return None if target_name == "none" else int(target_name)
