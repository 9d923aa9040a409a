"""A manually perturbed image, compared with C&W's result."""

from collections.abc import Sequence

import torch

from cw_core.display.quantities import format_distance, format_number
from cw_core.engine.result import Result
from cw_core.experiments.manual_attack import ManualAttempt
from cw_core.experiments.targets import get_source_and_target
from cw_core.report.formatting import format_class, format_outcome
from cw_core.report.plotting.frames import Frame, FrameImage
from cw_core.report.views.attack.result import build_prediction_image, build_probability_bars


def build_attempt_frame(
    attempt: ManualAttempt,
    reference_result: Result,
    class_names: Sequence[str],
    show_reference: bool,
) -> Frame:
    """Return the frame with the user's image and a second image beside it.

    Args:
        reference_result: C&W's attack on the same image, with the same target.
        show_reference: whether the second image is C&W's perturbation. Otherwise it is the
            attempt's gradient if it has one, or else its perturbation.
    """
    source_class, target_class = get_source_and_target(reference_result)
    prediction = int(attempt.logits.argmax())
    if reference_result.targets is None and prediction != source_class:
        target_class = prediction
    if show_reference:
        second_image = FrameImage(
            reference_result.delta[0],
            "C&W’s perturbation δ",
            is_signed=True,
            is_failure=not reference_result.success,
        )
    elif attempt.gradient is not None:
        # The box constraint limits each value: 0 cannot decrease, and 1 cannot increase.
        distance_to_bound = torch.where(attempt.gradient > 0, 1 - attempt.image, attempt.image)
        saliency = attempt.gradient * distance_to_bound
        second_image = FrameImage(
            saliency / saliency.abs().max().clamp(min=1e-30),
            "The gradient, where pixels can still change",
            caption="Lighten the green, and darken the purple.",
            is_signed=True,
        )
    else:
        delta = attempt.image - reference_result.original[0]
        second_image = FrameImage(delta, "Your perturbation δ", is_signed=True)
    class_arguments = class_names, source_class, target_class
    canvas = build_prediction_image(attempt.image, attempt.logits, *class_arguments, "Paint here")
    original_logits = reference_result.original_logits[0]
    return Frame(
        [canvas, second_image],
        _describe_attempt(attempt, reference_result, class_names),
        bars=build_probability_bars(attempt.logits, *class_arguments, original_logits),
        bars_title="Probabilities (ticks mark the original image)",
        metrics={
            "Your distance:": format_distance(attempt.distance, reference_result.norm),
            "C&W’s distance:": format_outcome(reference_result),
            "Margin:": format_number(attempt.margin),
        },
    )


def _describe_attempt(
    attempt: ManualAttempt, reference_result: Result, class_names: Sequence[str]
) -> str:
    source, target = (format_class(class_names, i) for i in get_source_and_target(reference_result))
    expected = target if reference_result.targets is not None else f"any class but {source}"
    prediction = format_class(class_names, int(attempt.logits.argmax()))
    distance = format_distance(attempt.distance, reference_result.norm)
    if not attempt.distance:
        return (
            f"Paint on the image until the network predicts {expected}. "
            "Change as little as you can."
        )
    if not attempt.success:
        return (
            f"Not yet: at {distance} the network predicts {prediction}. "
            f"It must predict {expected}, with a positive margin."
        )
    if not reference_result.success:
        return f"You did it: the network predicts {prediction} at {distance}, where C&W failed."
    ratio = attempt.distance / float(reference_result.distance)
    return (
        f"You did it: the network predicts {prediction}. You needed {distance}, which is "
        f"{format_number(ratio)} times C&W’s {format_outcome(reference_result)}."
    )
