"""Defensive distillation: how it saturates the softmax, and which attacks that stops."""

from dataclasses import replace
from functools import partial

import streamlit as st

from cw_core.display.quantities import NORM_NAMES
from cw_core.experiments import distillation
from cw_core.experiments.saturation import TEMPERATURES, measure_saturation
from cw_core.models.counterparts import find_robust_counterpart, read_training_threat_model
from cw_core.models.registry import find_cards
from cw_core.report.formatting import format_list
from cw_core.report.views.attack.result import build_attack_frame
from cw_core.report.views.distillation.attacks import (
    BaselinesReport,
    DistancesReport,
    TemperaturesReport,
)
from cw_core.report.views.distillation.saturation import (
    build_saturation_animation,
    describe_soft_labels,
    plot_soft_labels,
)
from pages.controls import (
    AttackSettings,
    ImageSet,
    View,
    confirm_run,
    query_params,
    select_images,
    select_view,
)
from pages.jobs import run_job
from pages.jobs.models import LoadedModel, load_shared_model
from pages.rendering import render_chart, render_text
from pages.shell.attacks import run_attack
from pages.shell.layout import run_page
from pages.shell.reports import render_linked_chart, render_next_steps, run_experiment
from pages.viewer import ImageViewer

VIEWS = {
    "softmax": View("Softmax saturation"),
    "training": View("Soft labels", ignored_controls=("target", "norm")),
    "earlier": View("Earlier attacks", ignored_controls=("norm",), supports_many_images=True),
    "temperature": View("Every temperature", ignored_controls=("norm",), supports_many_images=True),
    "robust": View("Real robustness", supports_many_images=True, initial_norm="training"),
}


def render_page(settings: AttackSettings) -> None:
    cards, card = find_cards()[0], settings.loaded_model.card
    if not (group := distillation.find_distillation_group(card, cards)):
        return render_text(
            f"This page compares a network with its distilled student, and {card.name} has none. "
            "Choose an MNIST or CIFAR-10 network."
        )
    view = select_view(settings)
    if card.name not in (group.undistilled, *group.students.values()) and view != "robust":
        render_text(
            f"{card.name} has no distilled student, so this view uses {group.undistilled}.",
            "notice",
        )
    with st.container(horizontal=True, vertical_alignment="center"):
        if view != "temperature":
            temperature = select_training_temperature(settings, list(group.students))
        if VIEWS[view].supports_many_images:
            images = select_images(settings)
    undistilled = load_shared_model(cards[group.undistilled])
    if view == "temperature":
        students = {t: load_shared_model(cards[name]) for t, name in group.students.items()}
        return render_temperatures(replace(settings, loaded_model=undistilled), images, students)
    student = load_shared_model(cards[group.students[temperature]])
    if view == "softmax":
        return render_saturation(settings, undistilled, student)
    if view == "training":
        return render_training(settings, student, temperature)
    if view == "earlier":
        return render_baselines(replace(settings, loaded_model=student), images, temperature)
    robust_card = find_robust_counterpart(undistilled.card, cards)
    robust_models = [load_shared_model(robust_card)] if robust_card else []
    render_distances(
        settings, images, [undistilled, student, *robust_models, settings.loaded_model]
    )
    if robust_card and (threat_model := read_training_threat_model(robust_card)):
        render_text(
            f"{robust_card.name} is adversarially trained against {NORM_NAMES[threat_model.norm]} "
            "attacks, and can be less robust under the other norms.",
            "note",
        )
    return None


def select_training_temperature(settings: AttackSettings, temperatures: list[int]) -> int:
    options = {str(t): f"Student trained at T = {t}" for t in temperatures}
    default = str(settings.loaded_model.card.training.get("temperature") or temperatures[-1])
    widget = partial(st.selectbox, width=280, label_visibility="collapsed")
    return int(settings.params.render_choice(widget, "Student", "training", options, default))


def render_saturation(
    settings: AttackSettings, undistilled: LoadedModel, student: LoadedModel
) -> None:
    saturations = {
        loaded_model.card.name: run_job(
            "Measuring the gradients",
            measure_saturation,
            loaded_model.model,
            settings.image,
            settings.target,
        )
        for loaded_model in (undistilled, student)
    }
    options = [f"{t:g}" for t in TEMPERATURES]
    selected = settings.params.read_value("softmax", query_params.make_choice_parser(options), "1")
    start_index = options.index(selected)
    figure, frames = build_saturation_animation(saturations, settings.classes, "saturation")
    viewer = ImageViewer(
        "softmax", on_scrub=lambda index: query_params.update_params(softmax=options[index])
    )
    viewer.show_scrubber(frames, "Divide the logits by T before softmax", start_index)
    render_linked_chart(figure, "saturation", frames[start_index], frames[start_index].summary)

    st.subheader("C&W uses the logits, and never softmax", anchor=False)
    results = [
        run_attack(replace(settings, loaded_model=loaded_model))
        for loaded_model in (undistilled, student)
    ]
    for role, model_name, result in zip(("plain", "student"), saturations, results, strict=True):
        frame = build_attack_frame(result, settings.classes)
        frame = replace(frame, summary=f"{model_name}: {frame.summary}")
        ImageViewer(role, max_image_width=170).show_frame(frame)
    render_next_steps(settings, results)


def render_training(settings: AttackSettings, student: LoadedModel, temperature: int) -> None:
    models = student.teacher, student.model
    soft_labels = run_job(
        "Computing the soft labels",
        distillation.compute_soft_labels,
        *models,
        settings.image,
        temperature,
    )
    render_text(summary := describe_soft_labels(soft_labels, student.card.name))
    figure = plot_soft_labels(soft_labels, temperature, settings.classes)
    render_chart(figure, "labels", summary, is_wide=True)
    st.write(
        "1. Train a **teacher** on the true labels, with its logits divided by "
        f"T = {temperature}.\n"
        "2. Record the teacher’s probabilities for the training set at that T. These are the "
        "**soft labels**.\n"
        "3. Train a **student** on the soft labels at the same T, and then deploy it at T = 1."
    )


def render_baselines(settings: AttackSettings, images: ImageSet, temperature: int) -> None:
    if confirm_run(settings, "the earlier attacks", 4000, len(images)):
        grid = distillation.build_gradient_source_grid(
            settings.model, temperature, settings.image.shape
        )
        run_experiment(settings, "earlier-attacks", grid, images, BaselinesReport)
    render_text(
        "The paper reports that distillation stops all five earlier attacks, even JSMA on the "
        "logits. There, dividing the logits by T restores L-BFGS but not FGSM, which it calls FGS. "
        "DeepFool is untargeted.",
        "note",
    )


def render_temperatures(
    settings: AttackSettings, images: ImageSet, students: dict[int, LoadedModel]
) -> None:
    """Attack each of `students`, which are keyed by training temperature."""
    names = {t: student.card.name for t, student in students.items()}
    if len(students) < 2:
        render_text(
            f"{format_list([*names.values()])} is the only student. Choose mnist to see seven."
        )
    elif confirm_run(settings, "every temperature", 300 * len(students), len(images)):
        models = {t: student.model for t, student in students.items()}
        grid = distillation.build_temperature_grid(models)
        build_report = partial(TemperaturesReport, students=names)
        run_experiment(settings, "temperatures", grid, images, build_report)


def render_distances(
    settings: AttackSettings, images: ImageSet, loaded_models: list[LoadedModel]
) -> None:
    models = {loaded_model.card.name: loaded_model.model for loaded_model in loaded_models}
    if confirm_run(replace(settings, norm="l2"), "all three norms", 450 * len(models), len(images)):
        grid = distillation.build_norm_grid(models)
        build_report = partial(DistancesReport, selected_norm=settings.norm)
        run_experiment(settings, "distances", grid, images, build_report)


run_page("distillation", render_page, ("training", "softmax"), VIEWS)
