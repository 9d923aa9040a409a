"""Select the defence: the model's own, one that the operator named, or a built-in one."""

import json
import os
import re
from dataclasses import replace

import streamlit as st

from cw_core.defences import DEFENCES, DefendedModel, defend
from cw_core.defences.named import NamedDefence, parse_defence
from cw_core.experiments import scales
from pages.controls.settings import AttackSettings
from pages.jobs.models import LoadedModel

OWN_DEFENCE = "own"  # the value of the `defence` parameter that selects a `DefendedModel`'s own
DEFAULT_DEFENCE = "bits:3"
DEFENCE_LABELS = {
    "bits": "Fewer bits",
    "jpeg": "JPEG",
    "noise": "Noise",
    "median": "Median",
    "blur": "Blur",
}


def select_defence(settings: AttackSettings) -> str:
    """Render the defence's controls, which all write the query parameter `defence`.

    Return `OWN_DEFENCE`, or a string for `defend`. That is an import path only if the operator
    listed it in CW_DEFENCES.
    """
    options = {OWN_DEFENCE: "Its own"} if isinstance(settings.model, DefendedModel) else {}
    for spec in json.loads(os.environ.get("CW_DEFENCES") or "[]"):
        options[spec] = re.sub("([_:])", r"\\\1", spec)  # labels are Markdown

    def parse_defence_param(text: str) -> str:
        return text if text in options else parse_defence(text).extra_repr()

    default = next(iter(options), DEFAULT_DEFENCE)
    defence = settings.params.read_value("defence", parse_defence_param, default)
    kind = defence.partition(":")[0]
    for name, label in DEFENCE_LABELS.items():
        is_selected = name == kind and defence not in options
        options.setdefault(defence if is_selected else name, label)
    with st.container(horizontal=True, gap="medium"):
        st.segmented_control(
            "Defence: preprocess each image before the network sees it",
            list(options),
            format_func=options.__getitem__,
            required=True,
            **settings.params.bind_widget("defence/kind", defence),
        )
        if kind in DEFENCES:
            _render_strength_slider(settings, parse_defence(defence))
    return defence


def _render_strength_slider(settings: AttackSettings, defence: NamedDefence) -> None:
    spec = DEFENCES[defence.name]
    strengths = scales.build_log_range(spec.minimum, spec.maximum, 6)
    if spec.step:
        strengths = list(range(int(spec.minimum), int(spec.maximum) + 1, spec.step))
    options = {
        f"{defence.name}:{strength:g}": f"{strength:g}"
        for strength in sorted({*strengths, defence.strength})
    }
    st.select_slider(
        spec.strength_label.capitalize(),
        list(options),
        format_func=options.get,
        **settings.params.bind_widget("defence/strength", defence.extra_repr()),
    )


def remove_own_defence(loaded_model: LoadedModel) -> LoadedModel:
    """Return the network inside a `DefendedModel`, or else `loaded_model` itself."""
    model = loaded_model.model
    return (
        replace(loaded_model, model=model.network)
        if isinstance(model, DefendedModel)
        else loaded_model
    )


def get_defended_model(loaded_model: LoadedModel, defence: str) -> DefendedModel:
    """Return the network behind `defence` alone, which replaces any defence of its own."""
    if defence == OWN_DEFENCE and isinstance(loaded_model.model, DefendedModel):
        return loaded_model.model
    undefended = remove_own_defence(loaded_model)
    return _build_defended_model(defence, id(undefended.model), undefended)


@st.cache_resource(max_entries=64, show_spinner=False)
def _build_defended_model(defence: str, model_id: int, _loaded_model: LoadedModel) -> DefendedModel:
    """Return one object per `defence` and `model_id`, as results are cached by model identity."""
    return defend(_loaded_model.model, defence)
