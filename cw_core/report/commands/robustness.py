"""The tables, the notes and the figures of `cw-explorer robustness`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from cw_core.data.labels import UNLABELLED
from cw_core.display.accuracy_figure import PIXEL_DESCRIPTIONS, paint_accuracy_figure
from cw_core.display.attack_figure import paint_attack_figure
from cw_core.display.figure_files import FigurePainter
from cw_core.display.quantities import (
    NORM_NAMES,
    format_count,
    format_percent,
    format_with_interval,
)
from cw_core.display.tables import shorten_name
from cw_core.engine.result import Result
from cw_core.evaluation.robustness_rows import RobustnessEvaluation
from cw_core.evaluation.setup import EvaluationSetup, format_model_name
from cw_core.report.commands.evaluate import describe_counts
from cw_core.report.export import format_latex_table
from cw_core.report.formatting import TableRows

type NamedEvaluations = Mapping[str, RobustnessEvaluation]  # by the model's display name
type EpsilonsByText = Mapping[str, float]  # each ε as the user typed it, such as "8/255"


def name_evaluations(evaluations: Sequence[RobustnessEvaluation]) -> NamedEvaluations:
    """Name each model as its card does: models/mine.json is "mine", unless another is too."""
    names = [_format_short_name(evaluation.setup) for evaluation in evaluations]
    return {
        name if names.count(name) == 1 else evaluation.setup.name: evaluation
        for name, evaluation in zip(names, evaluations, strict=True)
    }


def _format_short_name(setup: EvaluationSetup) -> str:
    card = setup.card
    is_path = PurePath(card.name).name in (card.file.name, card.file.stem)  # false on the hub
    return format_model_name(setup.settings | {"model": card.file.stem if is_path else card.name})


def _label_columns(evaluations: NamedEvaluations, epsilons: EpsilonsByText) -> dict[str, float]:
    """Return the ε of each accuracy column, by its heading."""
    norm_name = NORM_NAMES[next(iter(evaluations.values())).robustness.norm]
    return {"clean": 0.0} | {f"{norm_name} ≤ {text}": epsilon for text, epsilon in epsilons.items()}


def build_accuracy_table(evaluations: NamedEvaluations, epsilons: EpsilonsByText) -> TableRows:
    """Return one row for each model."""
    return [
        {"model": name, "images": f"{counts.image_count:,}"}
        | {
            heading: format_with_interval(result.accuracy(epsilon), result.interval(epsilon))
            for heading, epsilon in _label_columns(evaluations, epsilons).items()
        }
        for name, (_, result, counts) in evaluations.items()
    ]


def describe_accuracy_table(evaluations: NamedEvaluations) -> str:
    pixel_description = PIXEL_DESCRIPTIONS[next(iter(evaluations.values())).robustness.quantize]
    return f"Clean and robust accuracy on {pixel_description}, with 95% intervals."


def format_latex_accuracy_table(evaluations: NamedEvaluations, epsilons: EpsilonsByText) -> str:
    """Return the accuracy table with its intervals on a second line, so that it fits a page."""
    columns = _label_columns(evaluations, epsilons)
    rows, notes = [["model", "images", *columns]], [describe_accuracy_table(evaluations)]
    for name, (_, result, counts) in evaluations.items():
        accuracies = (format_percent(result.accuracy(epsilon)) for epsilon in columns.values())
        intervals = (map(format_percent, result.interval(epsilon)) for epsilon in columns.values())
        rows.append([name, f"{counts.image_count:,}", *accuracies])
        rows.append(["", "", *(f"({lower}–{upper})" for lower, upper in intervals)])
        if broken_count := int(result.broken.sum()):
            notes.append(
                f"{name}: the attack is broken on {format_count(broken_count, 'image')}, "
                "counted as not robust."
            )
    return format_latex_table(rows, notes)


def describe_evaluation(name: str, evaluation: RobustnessEvaluation) -> list[str]:
    """Return sentences on skipped images, gradient masking and failed self-checks."""
    setup, result, counts = evaluation
    unlabelled_count = int((setup.samples.labels == UNLABELLED).sum())  # none of them has a row
    counts = replace(
        counts, unlabelled_count=unlabelled_count, image_count=counts.image_count + unlabelled_count
    )
    sentences = describe_counts(counts, setup.samples)
    if broken_count := int(result.broken.sum()):
        # An earlier solver's file does not record which check failed.
        reason = " ".join(map(str, result.obstacles)) or (
            "The table does not count them as robust: no adversarial image was found at any "
            "distance, or their gradient was zero or not finite."
        )
        sentences.append(f"The attack is broken on {format_count(broken_count, 'image')}. {reason}")
    return [f"{name}: {sentence}" for sentence in sentences]


def create_accuracy_painter(
    evaluations: NamedEvaluations, epsilons: EpsilonsByText
) -> FigurePainter:
    """Return the plot of every model, with its ε axis in fractions if `epsilons` has one."""
    denominators = (text.partition("/")[2] for text in epsilons)
    return partial(
        paint_accuracy_figure,
        {name: evaluation.robustness for name, evaluation in evaluations.items()},
        marked_epsilons=list(epsilons.values()),
        denominator=next((int(d) for d in denominators if d.isdecimal() and len(d) < 7), None),
    )


def create_examples_painter(examples: Mapping[str, Mapping[int, Result]]) -> FigurePainter:
    """Return the figure of `examples`, which are keyed by model name and then by sample index."""
    rows = [
        result.build_figure_row(f"{shorten_name(name, 60)}, image {index}")
        for name, results in examples.items()
        for index, result in results.items()
    ]
    return partial(paint_attack_figure, rows)
