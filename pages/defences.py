"""A preprocessing defence against a replayed attack, a naive attack and an adaptive attack."""

from dataclasses import replace
from functools import partial

import streamlit as st

from cw_core import attack
from cw_core.defences import DefendedModel
from cw_core.experiments import scales
from cw_core.experiments.defences import (
    compute_margin_gradients,
    preprocess_and_predict,
    replay_attack,
)
from cw_core.experiments.targets import get_source_class
from cw_core.models.cards import Card
from cw_core.models.counterparts import find_robust_counterpart
from cw_core.models.registry import find_cards
from cw_core.report.formatting import describe_result
from cw_core.report.views.defences.accuracy import AttackScenario
from cw_core.report.views.defences.stages import DefenceFrames
from pages.controls import AttackSettings, View, confirm_run, select_view
from pages.controls.defence import (
    OWN_DEFENCE,
    get_defended_model,
    remove_own_defence,
    select_defence,
)
from pages.controls.views import SEGMENTED_CONTROL_KWARGS
from pages.jobs import run_job
from pages.jobs.models import load_shared_model
from pages.rendering import render_text
from pages.shell.accuracy_curves import (
    ACCURACY_NOTE,
    run_accuracy_experiment,
    select_labelled_batches,
)
from pages.shell.attacks import run_attack
from pages.shell.layout import run_page
from pages.shell.reports import render_next_steps
from pages.viewer import ImageViewer

VIEWS = {
    "on": View("1 · Add the defence"),
    "naive": View("2 · Naive attack"),
    "adapt": View("3 · Adaptive attack"),
}
# The approximate cost of the curves for one image, in undefended attacks.
CURVE_COST, STOCHASTIC_EXTRA_COST = 30, 36


def render_page(settings: AttackSettings) -> None:
    defence = select_defence(settings)
    view = select_view(settings)
    defended = get_defended_model(settings.loaded_model, defence)
    settings = replace(settings, loaded_model=remove_own_defence(settings.loaded_model))
    with st.container(key="defence-step"):
        render_step(settings, defended, view)
    render_accuracy_curves(
        settings, defended, "its own defence" if defence == OWN_DEFENCE else defence
    )


def render_step(settings: AttackSettings, model: DefendedModel, view: str) -> None:
    """Render the attack on one image that `view` selects: replayed, naive or adaptive."""
    undefended_result = run_attack(settings)
    if view == "on" and undefended_result.success and not undefended_result.delta.any():
        return render_text(
            f"Without the defence: {describe_result(undefended_result, settings.classes)}"
        )
    clean_prediction = run_job("Preprocessing", preprocess_and_predict, model, settings.image)
    frames = DefenceFrames(undefended_result, clean_prediction, settings.classes)
    run_defence = partial(run_job, "Preprocessing", replay_attack, model)
    if view == "on":
        result = undefended_result
        frame = frames.build_replay_frame(run_defence(result))
    else:
        # An unlabelled image takes the undefended prediction as its label.
        settings = replace(settings, label=get_source_class(undefended_result))
        kwargs = settings.attack_kwargs | {"adaptive": view == "adapt"}
        result = run_job("Attacking", attack, model, settings.image, **kwargs)
        if view == "naive":
            gradients = run_job(
                "Computing the gradients", compute_margin_gradients, model, undefended_result
            )
            frame = frames.build_naive_frame(result, gradients)
        else:
            frame = frames.build_adaptive_frame(result, run_defence(result))
    ImageViewer("defence", max_image_width=250).show_frame(frame)
    if view == "adapt" and not result.obstacles:
        render_text(
            "The attack found no gradient masking, so it had nothing to adapt to.", "notice"
        )
    return render_next_steps(settings, [result])


def select_reference_model(settings: AttackSettings) -> Card | None:
    """Return the adversarially trained counterpart, if the user adds its curve.

    It is optional because attacking it takes many restarts.
    """
    card = settings.loaded_model.card
    robust_card = find_robust_counterpart(card, find_cards()[0])
    if not robust_card or robust_card.name == card.name:
        return None
    options = {"none": "This network only", "robust": "Compare with adversarial training"}
    selected = settings.params.render_choice(
        st.segmented_control, "Reference", "reference", options, **SEGMENTED_CONTROL_KWARGS
    )
    return robust_card if selected == "robust" else None


def render_accuracy_curves(settings: AttackSettings, defended: DefendedModel, defence: str) -> None:
    st.subheader("Robust accuracy over many images", anchor=False)
    undefended = settings.loaded_model
    model_name = undefended.card.name
    with st.container(horizontal=True, gap="medium"):
        batches = select_labelled_batches(settings)
        robust_card = select_reference_model(settings)
    if not batches:
        return render_text(f"Accuracy needs labelled samples, and {model_name} has none.", "notice")
    models = {
        AttackScenario(model_name): undefended.model,
        AttackScenario(model_name, defence, adaptive=False): defended,
        AttackScenario(model_name, defence): defended,
    }
    note = ACCURACY_NOTE
    if robust_card:
        models[AttackScenario(robust_card.name)] = load_shared_model(robust_card).model
        note += f" {robust_card.name} is adversarially trained."

    image_count = sum(len(labels) for _, labels in batches)
    prediction = run_job("Preprocessing", preprocess_and_predict, defended, settings.image)
    is_stochastic = len(prediction.logits) > 1
    step_count = (CURVE_COST + STOCHASTIC_EXTRA_COST * is_stochastic) * settings.typical_step_count
    untargeted_settings = replace(settings, image_name="", target_name="none", kappa=0)
    if not confirm_run(untargeted_settings, f"the curves for {defence}", step_count, image_count):
        return None
    epsilon = scales.get_usual_epsilon(settings.image.shape, settings.norm)
    run_accuracy_experiment(models, batches, settings.norm, epsilon)
    return render_text(note, "note")


run_page("defences", render_page, ("defence", "count", "reference"), VIEWS)
