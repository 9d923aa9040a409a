"""Three attacks on a defended model: the undefended model's x′, a naive and an adaptive one."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cosine_similarity

from cw_core.display.quantities import format_number
from cw_core.engine.result import Result
from cw_core.experiments.defences import DefendedPrediction, MarginGradients
from cw_core.experiments.scales import get_usual_epsilon
from cw_core.experiments.targets import get_source_and_target, is_misclassified
from cw_core.report.formatting import describe_result, format_class, format_outcome
from cw_core.report.plotting.frames import Frame, FrameImage
from cw_core.report.views.attack.result import build_prediction_image, build_probability_bars

# A defence is broken if the adaptive attack stays within the usual ε, or within this multiple of
# the distance on the undefended network.
MAX_INEFFECTIVE_DISTANCE_RATIO = 1.25


@dataclass(frozen=True)
class DefenceFrames:
    """Builds the frame of each of the three attacks on one image."""

    undefended_result: Result  # the attack on the undefended model
    clean_prediction: DefendedPrediction  # the defended model's output for x
    class_names: Sequence[str]

    def build_replay_frame(self, replayed: DefendedPrediction) -> Frame:
        """Return the frame that shows whether the defence stops the undefended model's x′.

        Args:
            replayed: the defended model's output for `undefended_result.adversarial`.
        """
        result, clean, names = self.undefended_result, self.clean_prediction, self.class_names
        source_class, target_class = get_source_and_target(result)
        predictions = replayed.logits.argmax(1)  # one for each sample of a stochastic defence
        is_success = (
            predictions != source_class if result.targets is None else predictions == target_class
        )
        success_count, sample_count = int(is_success.sum()), len(predictions)
        prediction = format_class(names, int(predictions[0]))
        source, target = (format_class(names, i) for i in (source_class, target_class))
        verdict = "still works" if success_count else "stops working"
        summary = (
            f"Behind the defence, the attack on the undefended network {verdict}: the network "
            f"predicts {prediction}. With no defence, x′ turns {source} into {target}."
        )
        if not result.success or source_class == target_class or is_misclassified(result):
            summary = (
                f"{describe_result(result, names)} Behind the defence, the network predicts "
                f"{prediction} for x′."
            )
        elif sample_count > 1:
            summary = (
                f"Behind this random defence, the attack on the undefended network works in "
                f"{success_count} of {sample_count} forward passes. With no defence, x′ turns "
                f"{source} into {target}."
            )
        sample_text = " (one sample)" if sample_count > 1 else ""
        return Frame(
            [
                self._build_adversarial_image(result, "x′ with no defence"),
                self._build_image(
                    replayed.image, replayed.logits[0], f"x′ after preprocessing{sample_text}"
                ),
                self._build_image(
                    clean.image, clean.logits[0], f"x after preprocessing{sample_text}"
                ),
            ],
            summary + self._describe_clean_error(),
            bars=build_probability_bars(
                replayed.logits[0], names, source_class, target_class, result.logits
            ),
            bars_title="Probabilities (ticks: no defence)",
        )

    def build_naive_frame(self, result: Result, gradients: MarginGradients) -> Frame:
        """Return the frame of `result`, a non-adaptive attack, and any gradient masking."""
        is_stochastic = not gradients.defended.equal(gradients.resampled)
        if not gradients.defended.any():
            diagnosis = "The gradient through the defence is exactly 0, which is gradient masking."
        elif is_stochastic:
            similarity = cosine_similarity(
                gradients.defended.flatten(), gradients.resampled.flatten(), 0
            )
            diagnosis = (
                "The gradient through the defence is random: two samples have a cosine "
                f"similarity of {format_number(float(similarity))}, where 1 is the same direction."
            )
        else:
            diagnosis = "The gradient through this defence is not 0."
        outcome = f"succeeds at {format_outcome(result)}" if result.success else "fails"
        images = [
            _build_gradient_image(gradients.undefended, "The gradient with no defence"),
            _build_gradient_image(gradients.defended, "The gradient through the defence"),
        ]
        if is_stochastic:
            images.append(_build_gradient_image(gradients.resampled, "A second sample of it"))
        images.append(self._build_adversarial_image(result, "The naive attack’s x′"))
        summary = (
            f"The naive attack, which follows the defended network’s own gradient, {outcome}. "
            f"{diagnosis}{self._describe_clean_error()}"
        )
        return Frame(images, summary, not result.success)

    def build_adaptive_frame(self, result: Result, prediction: DefendedPrediction) -> Frame:
        """Return the frame that compares an adaptive attack with the undefended one.

        Args:
            result: the adaptive attack.
            prediction: the defended model's output for `result.adversarial`.
        """
        reference, summary = self.undefended_result, describe_result(result, self.class_names)
        outcome, reference_outcome = format_outcome(result), format_outcome(reference)
        if all(each.success and each.delta.any() for each in (result, reference)):
            ratio = float(result.distance / reference.distance)
            epsilon = get_usual_epsilon(result.original.shape, result.norm)
            verdict = "On this image, the defence raises the distance."
            if result.distance <= epsilon or ratio <= MAX_INEFFECTIVE_DISTANCE_RATIO:
                verdict = "On this image, the adaptive attack breaks the defence."
            summary = (
                f"{verdict} {summary} That is {format_number(ratio)} times the distance with no "
                f"defence, {reference_outcome}."
            )
        return Frame(
            [
                self._build_adversarial_image(result, "The adaptive attack’s x′"),
                self._build_image(prediction.image, prediction.logits[0], "x′ after preprocessing"),
                FrameImage(result.delta[0], "δ with the defence", outcome, is_signed=True),
                FrameImage(
                    reference.delta[0], "δ with no defence", reference_outcome, is_signed=True
                ),
            ],
            summary + self._describe_clean_error(),
            not result.success,
        )

    def _build_image(self, image: Tensor, logits: Tensor, title: str) -> FrameImage:
        source_and_target = get_source_and_target(self.undefended_result)
        return build_prediction_image(image, logits, self.class_names, *source_and_target, title)

    def _build_adversarial_image(self, result: Result, title: str) -> FrameImage:
        image = self._build_image(result.adversarial[0], result.logits, title)
        return image._replace(is_failure=not result.success)

    def _describe_clean_error(self) -> str:
        """Return a sentence if the defence alone changes the prediction for x, or else ""."""
        prediction = int(self.clean_prediction.logits.argmax(1).mode().values)
        if prediction == get_source_and_target(self.undefended_result)[0]:
            return ""
        class_name = self.class_names[prediction]
        return f" Without any attack, the defended network predicts “{class_name}”."


def _build_gradient_image(gradient: Tensor, title: str) -> FrameImage:
    """Return the C×H×W `gradient`, normalised to [−1, 1]."""
    caption = (
        "Lighten the green, and darken the purple."
        if gradient.any()
        else "It is exactly 0 everywhere."
    )
    normalised = gradient / gradient.abs().max().clamp(min=1e-30)
    return FrameImage(normalised, title, caption=caption, is_signed=True)
