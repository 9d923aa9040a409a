"""The links of the two lectures and the lab sheet, which docs/lesson.md and docs/lab.md explain."""

from typing import NamedTuple
from urllib.parse import parse_qsl

import streamlit as st

from pages.rendering.settings_id import get_settings_id
from pages.shell.lessons import LESSONS
from pages.shell.registry import PAGES_BY_NAME


class CourseStep(NamedTuple):
    label: str
    page_name: str
    query: str


def _build_lab_task(label: str, page_name: str, lesson_index: int) -> CourseStep:
    """Return a step that opens one of the page's lessons, whose answer the page then shows."""
    return CourseStep(label, page_name, LESSONS[page_name][lesson_index].query)


_SEVEN_TO_THREE = "model=mnist&image=0&target=3"
_DISJOINT_PAIR = "model=mnist-half-a&victim=mnist-half-b-distilled-100"

COURSE = {
    "Lecture 1: attacks": (
        CourseStep("An adversarial example", "attack", ""),
        CourseStep("An attack by hand", "your_turn", _SEVEN_TO_THREE),
        CourseStep("The objective, κ and c", "attack", _SEVEN_TO_THREE),
        CourseStep("Logits, not probabilities", "logit_path", _SEVEN_TO_THREE),
        CourseStep("Inside the network", "inside_network", "model=cifar10&image=1&target=2"),
        CourseStep("The L0 attack", "l0_elimination", _SEVEN_TO_THREE),
        CourseStep("FGSM, BIM and PGD", "compare_attacks", f"{_SEVEN_TO_THREE}&norm=linf"),
    ),
    "Lecture 2: defences": (
        CourseStep("Robust accuracy", "compare_attacks", "model=mnist&view=accuracy"),
        CourseStep("Gradient masking", "distillation", _SEVEN_TO_THREE),
        CourseStep("What distillation stops", "distillation", f"{_SEVEN_TO_THREE}&view=earlier"),
        CourseStep("Adaptive attacks", "defences", f"{_SEVEN_TO_THREE}&norm=linf&defence=bits:3"),
        CourseStep("Transfer attacks", "transfer", f"{_DISJOINT_PAIR}&image=0&target=3"),
        CourseStep("Adversarial training", "adversarial_training", "model=mnist&image=4&target=9"),
        CourseStep("Its cost", "adversarial_training", "model=cifar10&image=3&target=2&kappa=3"),
    ),
    "Lab sheet": (
        _build_lab_task("Three norms", "attack", 0),
        _build_lab_task("The constant c", "c_and_kappa", 1),
        _build_lab_task("Amplification", "inside_network", 0),
        _build_lab_task("Weak and strong attacks", "compare_attacks", 2),
        _build_lab_task("A vanishing gradient", "distillation", 0),
        _build_lab_task("A preprocessing defence", "defences", 0),
        _build_lab_task("Transferability", "transfer", 0),
        _build_lab_task("The threat model", "adversarial_training", 1),
    ),
}


def render_course_menus() -> None:
    """Render a menu of links for each part of `COURSE`."""
    for index, (title, steps) in enumerate(COURSE.items()):
        # A key that depends on the settings closes the menu when one of its links is followed.
        menu = st.popover(
            title, icon=":material/school:", key=f"course-{index}-{get_settings_id()}"
        )
        with menu, st.container(key=f"course-links-{index}", gap=None):
            for number, step in enumerate(steps, 1):
                st.page_link(
                    PAGES_BY_NAME[step.page_name].file,
                    label=f"{number} · {step.label}",
                    query_params=dict(parse_qsl(step.query)),
                )
