"""Adversarial training: the same attack on a standard network and on its robust counterpart."""

import html
from dataclasses import replace

import streamlit as st
lazy from torch import nn

from cw_core.engine.result import Result
from cw_core.experiments.manual_attack import evaluate_attempt
from cw_core.experiments.scales import get_usual_epsilon
from cw_core.models.counterparts import TrainingPair, find_training_pair, read_training_threat_model
from cw_core.models.registry import find_cards
from cw_core.report.views import adversarial_training as report
from cw_core.report.views.defences.accuracy import AttackScenario
from pages.controls import AttackSettings, View, confirm_run, select_view
from pages.jobs import run_job
from pages.jobs.models import load_shared_model
from pages.rendering import render_text
from pages.shell.accuracy_curves import (
    ACCURACY_NOTE,
    LabelledBatch,
    run_accuracy_experiment,
    select_labelled_batches,
)
from pages.shell.attacks import run_attack
from pages.shell.layout import run_page
from pages.shell.reports import render_next_steps
from pages.viewer import ImageViewer

VIEWS = {
    "attack": View("The same attack", initial_norm="training"),
    "accuracy": View("Robust accuracy", ("target", "kappa"), initial_norm="training"),
}
CURVE_COST = 20  # the approximate cost of both curves for one image, in attacks


def render_page(settings: AttackSettings) -> None:
    cards, card = find_cards()[0], settings.loaded_model.card
    if not (pair := find_training_pair(card, cards)):
        render_text(
            "This page compares a standard network with its adversarially trained counterpart, "
            f"and {card.name} is not one of such a pair. Choose an MNIST or CIFAR-10 network."
        )
        return
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        view = select_view(settings)
        batches = select_labelled_batches(settings) if view == "accuracy" else []
    with st.container():
        if notice := report.describe_norm_mismatch(pair.robust, settings.norm):
            render_text(notice, "notice")
    if view == "attack":
        render_attacks(settings, pair)
    else:
        render_accuracy(settings, pair, batches)


def render_attacks(settings: AttackSettings, pair: TrainingPair) -> None:
    with st.container():
        model_settings = [replace(settings, loaded_model=load_shared_model(card)) for card in pair]
        results = [run_attack(each) for each in model_settings]
    render_text(report.describe_attack_pair(pair, results[0], results[1], settings.classes))
    for role, each, result in zip(pair._fields, model_settings, results, strict=True):
        render_attack_row(each, result, role)
    render_text(report.describe_direction_images(settings.image.shape[1]), "note")
    render_next_steps(settings, results)


def render_attack_row(settings: AttackSettings, result: Result, viewer_name: str) -> None:
    card = settings.loaded_model.card
    text_column, viewer_column = st.columns([1, 4], vertical_alignment="center")
    with text_column:
        st.html(f'<b class="network-name">{html.escape(card.name)}</b>')
        render_text(report.describe_training(card), "note")
    with viewer_column:
        arguments = settings.model, result, result.original[0]
        attempt = run_job("Computing the gradient", evaluate_attempt, *arguments, True)
        assert attempt.gradient is not None
        frame = report.build_comparison_frame(result, attempt.gradient, settings.classes)
        ImageViewer(viewer_name, max_image_width=175).show_frame(frame)


def render_accuracy(
    settings: AttackSettings, pair: TrainingPair, batches: list[LabelledBatch]
) -> None:
    """Compare the networks at the ε of the training or, under another norm, at the usual one."""
    if not batches:
        render_text(f"Accuracy needs labelled samples, and {pair.standard.name} has none.")
        return
    threat_model = read_training_threat_model(pair.robust)
    epsilon = get_usual_epsilon(settings.image.shape, settings.norm)
    if threat_model and threat_model.norm == settings.norm:
        epsilon = threat_model.epsilon
    image_count = sum(len(labels) for _, labels in batches)
    step_count = CURVE_COST * settings.typical_step_count
    arguments = replace(settings, image_name=""), "the evaluation of both networks", step_count
    if confirm_run(*arguments, image_count, always_confirm=True):
        models: dict[AttackScenario, nn.Module] = {
            report.NetworkScenario(card.name): load_shared_model(card).model for card in pair
        }
        run_accuracy_experiment(
            models, batches, settings.norm, epsilon, report.TrainingAccuracyReport
        )
    for card in pair:
        render_text(f"{card.name}: {report.describe_training(card)}", "note")
    render_text(ACCURACY_NOTE, "note")


run_page("adversarial_training", render_page, ("count",), VIEWS)
