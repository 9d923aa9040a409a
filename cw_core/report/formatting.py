"""Format classes and attack results as plain text."""

from collections.abc import Sequence

from cw_core.display.quantities import (
    format_distance,
    format_norm_value,
    format_number,
    format_percent,
    format_probability,
)
from cw_core.engine.result import Result
from cw_core.experiments.targets import get_source_and_target, is_misclassified
from cw_core.report.paper_results import ReferenceValue

type TableRows = list[dict[str, str]]  # each row maps column names to formatted cells


def format_class(class_names: Sequence[str], class_index: int) -> str:
    """Return the name of a class in quotation marks."""
    return f"“{class_names[class_index]}”"


def format_list(items: Sequence[str]) -> str:
    """Join `items` as in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def format_outcome(result: Result) -> str:
    """Return the distance of a single-image `result`, or "failed"."""
    return format_distance(float(result.distance), result.norm) if result.success else "failed"


def format_reference(reference: ReferenceValue | None, norm: str | None = None) -> str:
    """Return the paper's mean distance, followed by its success rate if that is below 100%.

    With a `norm` the distance is in the format of `format_norm_value`, and otherwise as printed.
    """
    if reference is None:
        return ""
    if (distance := reference.distance) is None:
        return "never succeeded"
    suffix = f" ({format_percent(reference.success_rate)})" if reference.success_rate < 1 else ""
    return (format_norm_value(distance, norm) if norm else f"{distance:g}") + suffix


def get_competing_class(result: Result) -> int:
    """Return the class against which the margin of a single-image `result` is measured."""
    source_class, target_class = get_source_and_target(result)
    if result.targets is None:
        return source_class
    top_class, runner_up = map(int, result.logits[0].topk(2).indices)
    return runner_up if top_class == target_class else top_class


def describe_result(result: Result, class_names: Sequence[str]) -> str:
    """Return a summary of a single-image `result` in one or two sentences."""
    source, target, competitor = (
        format_class(class_names, class_index)
        for class_index in (*get_source_and_target(result), get_competing_class(result))
    )
    margin, kappa = float(result.margin), float(result.kappa)
    mask_clause = "" if result.mask is None else " within the mask"
    context = ""
    if is_misclassified(result):
        prediction = format_class(class_names, int(result.original_logits.argmax()))
        context = f"The network already misclassifies this {source} as {prediction}. "
    if not result.success:
        if margin >= kappa:
            reason = "but not reliably"
        elif margin > 0:
            reason = f"which is less than κ = {format_number(kappa)}"
        else:
            reason = "and it must be positive"
        return (
            f"{context}The attack failed{mask_clause}. At best, the margin of {target} over "
            f"{competitor} is {format_number(margin)}, {reason}."
        )
    confidence = format_probability(result.logits[0].softmax(0).max())
    if context and not result.delta.any():
        return f"{context}An untargeted attack has nothing to change."
    if not result.delta.any():
        return (
            f"The network already predicts {target}, with {confidence} confidence, so there is "
            "nothing to change. Pick another target."
        )
    distance = format_norm_value(float(result.distance), result.norm, with_decimal=True)
    perturbation = {
        "l2": f"A perturbation of ‖δ‖₂ = {distance}",
        "l0": f"Changing {format_distance(float(result.distance), 'l0')}",
        "linf": f"Changing each value by at most {distance}",
    }[result.norm]
    if context:
        return (
            f"{context}{perturbation} raises the margin over {source} to {format_number(margin)}."
        )
    if source == target:
        return (
            f"The network already predicts {target}. {perturbation} raises its margin to "
            f"{format_number(margin)}."
        )
    return (
        f"{perturbation}{mask_clause} turns {source} into {target}, with {confidence} confidence."
    )
