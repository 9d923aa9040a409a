"""The same attack on a standard and on an adversarially trained network."""

from collections.abc import Sequence

from torch import Tensor

from cw_core.display import colours
from cw_core.display.quantities import NORM_NAMES, format_count, format_distance, format_percent
from cw_core.engine.result import Result
from cw_core.experiments.targets import get_source_and_target
from cw_core.models.cards import Card
from cw_core.models.counterparts import TrainingPair, read_training_threat_model
from cw_core.report.formatting import describe_result, format_class
from cw_core.report.plotting.frames import Frame, FrameImage
from cw_core.report.plotting.images import apply_diverging_scale
from cw_core.report.views.attack.result import build_prediction_image
from cw_core.report.views.defences.accuracy import AccuracyReport, AttackScenario

MIN_NOTABLE_RATIO = 1.2  # two distances within this factor are described as similar
SATURATION_QUANTILE = 0.99  # of the magnitudes in a colour image of δ or of a gradient


def describe_training(card: Card) -> str:
    """State the threat model that the network was trained against, and its clean accuracy."""
    text = "Its card records no adversarial training."
    if threat_model := read_training_threat_model(card):
        budget = format_distance(threat_model.epsilon, threat_model.norm, with_decimal=True)
        text = f"Adversarially trained, against perturbations up to {budget}."
    elif "data_set" in card.training:
        text = "Trained with no adversarial examples."
    accuracy = f" Its clean accuracy is {format_percent(card.accuracy)}." if card.accuracy else ""
    return text + accuracy


def describe_norm_mismatch(card: Card, norm: str) -> str | None:
    """Return a notice if `card` was adversarially trained under another norm than `norm`."""
    threat_model = read_training_threat_model(card)
    if not threat_model or threat_model.norm == norm:
        return None
    return (
        f"{card.name} was trained against {NORM_NAMES[threat_model.norm]} attacks, and this is an "
        f"{NORM_NAMES[norm]} attack. Robustness under one norm need not carry over to another."
    )


def describe_accuracy_cost(pair: TrainingPair) -> str:
    """Compare the clean accuracies in the two cards. Return "" if either has none."""
    if not (pair.standard.accuracy and pair.robust.accuracy):
        return ""
    standard, robust = map(format_percent, (pair.standard.accuracy, pair.robust.accuracy))
    if standard == robust:
        return f"Both have a clean accuracy of {robust}."
    if pair.robust.accuracy > pair.standard.accuracy:
        return f"It costs no clean accuracy: {robust}, against {standard}."
    return f"The cost is in clean accuracy, which falls from {standard} to {robust}."


def describe_attack_pair(
    pair: TrainingPair, standard: Result, robust: Result, class_names: Sequence[str]
) -> str:
    """Compare the distances of two single-image results, if both attacks had work to do."""
    results = {pair.standard.name: standard, pair.robust.name: robust}
    if not all(result.success and result.delta.any() for result in results.values()):
        sentences = {name: describe_result(result, class_names) for name, result in results.items()}
        if len(set(sentences.values())) == 1:
            return f"On both networks: {sentences[pair.robust.name]}"
        return " ".join(f"On {name}: {sentence}" for name, sentence in sentences.items())
    ratio = float(robust.distance / standard.distance)
    verdict = "needs a perturbation of about the same size"
    if ratio >= MIN_NOTABLE_RATIO:
        verdict = f"needs a perturbation {ratio:,.1f} times as large"
    elif ratio <= 1 / MIN_NOTABLE_RATIO:
        verdict = f"needs a perturbation only {ratio:.0%} as large"
    goal = "Changing the prediction for this image"
    if robust.targets is not None:
        goal = f"Turning this image into {format_class(class_names, int(robust.targets[0]))}"
    return (
        f"{goal} {verdict} on {pair.robust.name} as on {pair.standard.name}. "
        f"{describe_accuracy_cost(pair)}"
    ).strip()


def build_comparison_frame(result: Result, gradient: Tensor, class_names: Sequence[str]) -> Frame:
    """Return the frame with x, x′, δ and `gradient`, the C×H×W gradient of the margin at x."""
    class_arguments = class_names, *get_source_and_target(result)
    original = build_prediction_image(
        result.original[0], result.original_logits, *class_arguments, "x"
    )
    title = "x′" if result.success else "x′, the best attempt"
    adversarial = build_prediction_image(
        result.adversarial[0], result.logits, *class_arguments, title
    )
    distance = format_distance(float(result.compute_distances()[result.norm]), result.norm)
    return Frame(
        [
            original,
            adversarial._replace(is_failure=not result.success),
            _build_direction_image(result.delta[0], "δ, magnified")._replace(headline=distance),
            _build_direction_image(gradient, "Input gradient at x")._replace(
                headline=format_distance(float(gradient.norm()), "l2")
            ),
        ]
    )


def describe_direction_images(channel_count: int) -> str:
    """Explain the images of `_build_direction_image`."""
    colour_key = "Green is lighter, and purple is darker."
    if channel_count == 3:
        colour_key = "They are drawn in colour, and grey is 0."
    return (
        "The input gradient is that of the margin: the direction in which the attack starts. "
        f"Each δ and each gradient is scaled separately. {colour_key} Look for the shape of the "
        "new class in each x′ and δ, and raise κ to let the attack go further."
    )


def _build_direction_image(direction: Tensor, title: str) -> FrameImage:
    """Scale the C×H×W `direction` to be visible: as RGB around grey, or on the diverging scale."""
    magnitudes = direction[direction != 0].abs()
    limit = magnitudes.quantile(SATURATION_QUANTILE) if len(magnitudes) else 1
    scaled = (direction / limit).clamp(-1, 1)
    if len(direction) == 3:
        return FrameImage((scaled + 1) / 2, title)
    return FrameImage(apply_diverging_scale(scaled), title)


class NetworkScenario(AttackScenario):
    """A network with no preprocessing defence, which is labelled by its name alone."""

    @property
    def label(self) -> str:
        return self.network


class TrainingAccuracyReport(AccuracyReport):
    """The robust accuracy of a standard network, and then of its robust counterpart."""

    LINE_STYLES = (colours.SOURCE, 4), (colours.SUCCESS, 4)

    def describe(self) -> str:
        """Compare the accuracies at `epsilon`, and state whether they differ significantly."""
        (standard_name, standard), (robust_name, robust) = (
            (scenario.network, result) for scenario, result in self.robustness_results.items()
        )
        standard_lower, standard_upper = standard.interval(self.epsilon)
        robust_lower, robust_upper = robust.interval(self.epsilon)
        if standard.broken.any() or robust.broken.any():
            verdict = "A self-check failed, so this comparison is inconclusive."
        elif robust_lower > standard_upper:
            verdict = "Adversarial training helps at this ε."
        elif robust_upper < standard_lower:
            verdict = "The adversarially trained network is less robust at this ε."
        elif robust.accuracy(self.epsilon) > standard.accuracy(self.epsilon):
            verdict = "Adversarial training may help, but on so few images its gain may be chance."
        else:
            verdict = "Adversarial training gains nothing at this ε."
        return (
            f"{verdict} At {self.epsilon_label} on {format_count(len(robust.distance), 'image')}, "
            f"robust accuracy is {format_percent(robust.accuracy(self.epsilon))} for {robust_name} "
            f"and {format_percent(standard.accuracy(self.epsilon))} for {standard_name}."
        )
