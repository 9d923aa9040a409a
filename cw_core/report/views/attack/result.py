"""The view of one attack: its images, its class probabilities, and the solver's run."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cw_core.display import colours
from cw_core.display.quantities import (
    NORM_NAMES,
    format_count,
    format_distance,
    format_duration,
    format_norm_value,
    format_number,
    format_percent,
    format_probability,
)
from cw_core.engine.result import Progress, Result
from cw_core.experiments.targets import get_source_and_target
from cw_core.report.formatting import describe_result, format_class, get_competing_class
from cw_core.report.plotting.frames import Bar, Frame, FrameImage

MAX_DISPLAYED_CLASS_COUNT = 10
_ORIGINAL_TITLE, _PERTURBATION_TITLE = "Original image x", "Perturbation δ, magnified"
_SOLVER_LABELS = {
    "fast": "The fast solver",
    "paper": "The paper’s solver",
    "fixed c": "The paper’s descent at a fixed c",
}
_ALGORITHM_DESCRIPTIONS = {
    "fast": {
        "l2": "It adjusts c at every step, whereas the paper runs a full descent for each c.",
        "linf": "It adjusts τ at every step, whereas the paper runs a full descent for each τ.",
        "l0": "It freezes more pixels in each round than the paper does, and can unfreeze them.",
    },
    "paper": {
        "l2": "It finds the smallest c that succeeds by binary search, with a descent for each c.",
        "linf": "It shrinks τ after each descent that succeeds, and doubles c after a failure.",
        "l0": "It freezes pixels after each descent that succeeds, and doubles c after a failure.",
    },
}


def select_displayed_classes(logits: Tensor, *required_classes: int) -> list[int]:
    """Return at most `MAX_DISPLAYED_CLASS_COUNT` classes: all, in order, if they fit.

    Args:
        logits: N×classes. Classes are ranked by their highest probability in any row.
        required_classes: the classes that come first if only some fit.
    """
    if logits.shape[1] <= MAX_DISPLAYED_CLASS_COUNT:
        return list(range(logits.shape[1]))
    top_classes = logits.log_softmax(1).amax(0).topk(MAX_DISPLAYED_CLASS_COUNT).indices.tolist()
    return list(dict.fromkeys([*required_classes, *top_classes]))[:MAX_DISPLAYED_CLASS_COUNT]


def build_probability_bars(
    logits: Tensor,
    class_names: Sequence[str],
    source_class: int,
    target_class: int,
    previous_logits: Tensor | None = None,
) -> list[Bar]:
    """Return a bar for the probability of each displayed class.

    Args:
        logits: one image's logits, as a vector or 1×classes.
        previous_logits: likewise. A tick on each bar marks the probability that they give.
    """
    rows = torch.stack([row.flatten() for row in (logits, previous_logits) if row is not None])
    probabilities, *previous = rows.softmax(1).tolist()
    top_two = rows[0].topk(2).indices.tolist()  # the margin is measured against one of these
    return [
        Bar(
            class_names[i],
            probabilities[i],
            format_probability(probabilities[i]) if probabilities[i] >= 0.001 else "",
            colours.get_class_colour(i, source_class, target_class),
            previous[0][i] if previous and previous[0][i] >= 0.01 else None,
        )
        for i in select_displayed_classes(rows, source_class, target_class, *top_two)
    ]


def build_prediction_image(
    image: Tensor,
    logits: Tensor,
    class_names: Sequence[str],
    source_class: int,
    target_class: int,
    title: str,
) -> FrameImage:
    """Return `image` with the predicted class and its probability as the headline.

    Args:
        image: C×H×W.
        logits: its logits, as a vector or 1×classes.
    """
    confidence, top_index = logits.flatten().softmax(0).max(0)
    prediction = int(top_index)
    colour = colours.get_class_colour(prediction, source_class, target_class)
    headline = f"“{class_names[prediction]}” {format_probability(confidence)}"
    return FrameImage(
        image, title, headline, colours.SOURCE if prediction == source_class else colour
    )


def build_attack_frame(result: Result, class_names: Sequence[str]) -> Frame:
    """Return the frame with x, x′, δ and the outcome of an attack on one image."""
    mask = None if result.mask is None else result.mask[0]
    class_arguments, is_failure = (class_names, *get_source_and_target(result)), not result.success
    original = build_prediction_image(
        result.original[0], result.original_logits, *class_arguments, _ORIGINAL_TITLE
    )
    title = "Best failed attempt x′" if is_failure else "Adversarial example x′"
    adversarial = build_prediction_image(
        result.adversarial[0], result.logits, *class_arguments, title
    )
    distance = format_distance(float(result.compute_distances()[result.norm]), result.norm)
    perturbation = FrameImage(
        result.delta[0], _PERTURBATION_TITLE, distance, is_signed=True, mask=mask
    )
    margin_label = f"Margin over {format_class(class_names, get_competing_class(result))}"
    return Frame(
        (original, adversarial._replace(is_failure=is_failure), perturbation),
        describe_result(result, class_names),
        is_failure,
        build_probability_bars(result.logits, *class_arguments, result.original_logits),
        "Probabilities of x′ (x as ticks)",
        format_norms(result) | {margin_label: format_number(float(result.margin))},
        is_equation=True,
    )


def build_preview_frame(result: Result, class_names: Sequence[str], setting: str = "") -> Frame:
    """Return the frame of a step-limited attack during a drag, at a `setting` such as "κ = 9"."""
    frame = build_attack_frame(result, class_names)
    summary = frame.summary.replace("The attack failed", "There is no success yet")
    step_text = format_count(result.trace[0].steps, "step")
    subject = f"This preview at {setting}" if setting else "This preview"
    return replace(
        frame, summary=f"{summary} {subject} took {step_text}; release for the full attack."
    )


def build_progress_frame(
    progress: Progress, original_logits: Tensor, target: int | None, class_names: Sequence[str]
) -> Frame:
    """Return the frame of the best adversarial image so far, or else of the current iterate.

    Args:
        original_logits: the logits of x, as a vector or 1×classes.
        target: the target class, or None if the attack is untargeted.
    """
    x, source_class = progress.original.cpu(), int(original_logits.argmax())
    step_text = format_count(progress.step, "step")
    iterate = FrameImage(progress.image.cpu(), "Current iterate x′")
    summary = f"The attack has not succeeded yet, after {step_text}."
    if progress.best is not None:
        target_text = "another class" if target is None else f"“{class_names[target]}”"
        iterate = FrameImage(progress.best.cpu(), "Best x′ so far", target_text, colours.TARGET)
        summary = (
            f"The network now predicts {target_text}. "
            f"This is the smallest perturbation found in the first {step_text}."
        )
    class_arguments = class_names, source_class, -1 if target is None else target
    original = build_prediction_image(x, original_logits, *class_arguments, _ORIGINAL_TITLE)
    perturbation = FrameImage(iterate.image - x, _PERTURBATION_TITLE, is_signed=True)
    return Frame(
        (original, iterate, perturbation),
        summary,
        bars=build_probability_bars(
            original_logits, class_names, source_class, source_class if target is None else target
        ),
        bars_title="Probabilities of x",
        metrics={"L2": format_number(float(perturbation.image.norm()))},
        is_equation=True,
    )


def format_norms(result: Result) -> dict[str, str]:
    """Return the L2, L0 and L∞ norms of δ as text, by label."""
    distances = result.compute_distances()
    return {
        NORM_NAMES[norm]: format_norm_value(float(distances[norm]), norm)
        for norm in ("l2", "l0", "linf")
    }


def describe_for_beginners(result: Result, class_names: Sequence[str]) -> str:
    """Describe a successful attack without reference to norms."""
    source_name, target_name = (f"“{class_names[i]}”" for i in get_source_and_target(result))
    confidence = format_probability(result.logits[0].softmax(0).max())
    mean_difference = format_percent(float(result.delta.abs().mean()))
    return (
        f"The pixels of these two images differ by {mean_difference} on average, yet the network’s "
        f"prediction changes from {source_name} to {target_name}, with {confidence} confidence."
    )


def describe_solver_run(result: Result, is_from_batch: bool = False) -> str:
    """Describe the solver's step count, duration, device and algorithm."""
    cost = f"{format_count(result.trace[0].steps, 'step')} and {format_duration(result.seconds)}"
    batch_note = ""
    if is_from_batch:
        batch_note = (
            ", in a batch of attacks. A link to this page runs it alone, so its result can differ "
            "slightly"
        )
    solver_label = _SOLVER_LABELS[result.solver]
    algorithm = _ALGORITHM_DESCRIPTIONS.get(result.solver, {}).get(result.norm, "")
    if result.norm == "l2" and result.trace[0].tau.isfinite().any():
        algorithm += " The gap in the curve of c is a restart as an L∞ attack, which has no c."
    return f"{solver_label} took {cost} on the {result.device}{batch_note}. {algorithm}".strip()


def describe_misclassification(
    result: Result, label: int | None, class_names: Sequence[str]
) -> str | None:
    """Return a notice if x has a `label` that differs from its prediction, or else None.

    The summary of an untargeted attack already says so.
    """
    prediction = int(result.original_logits.argmax())
    if result.targets is None or label is None or label == prediction:
        return None
    return (
        f"The network is wrong before any attack: this image is labelled “{class_names[label]}”, "
        f"and its prediction is “{class_names[prediction]}”."
    )
