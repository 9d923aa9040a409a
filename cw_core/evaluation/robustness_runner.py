"""Measure the robustness of models over many images, resuming from the rows of a results file."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from cw_core.errors import InputError
from cw_core.evaluation.epsilons import find_robust_epsilon
from cw_core.evaluation.results_file import ResultsFile, open_results_file
from cw_core.evaluation.robustness import robustness
from cw_core.evaluation.robustness_rows import (
    COLUMNS,
    RobustnessEvaluation,
    ThreatModel,
    find_completed_images,
    read_evaluation,
    summarise_stored,
)
from cw_core.evaluation.setup import EvaluationCounts, EvaluationSetup, select_first_images
from cw_core.evaluation.stored_results import StoredResults, detect_stored_results
from cw_core.experiments.probing import predict_logits


def evaluate_robustness(
    setups: Sequence[EvaluationSetup],
    threat_model: ThreatModel,
    image_count: int | None,
    output_path: Path,
) -> tuple[list[RobustnessEvaluation], StoredResults | None]:
    """Attack each setup's first labelled samples, appending the missing rows to `output_path`.

    If the file is from an earlier solver, summarise it instead, and run no attack.

    Args:
        setups: the models, each with its samples.
        threat_model: an image whose rows do not decide its `epsilons` is attacked again, and gets
            a further row.
        image_count: None selects the default count, or all images of an earlier solver's file.
        output_path: the CSV file, with one row per model and image.

    Returns:
        One evaluation per setup, and None. For an earlier solver's file: one evaluation per setup
        that has rows in it, and the file's `StoredResults`.
    """
    labelled = [_require_labelled_indices(setup) for setup in setups]
    with open_results_file(output_path, COLUMNS) as file:
        stored = detect_stored_results(file)
        file.require_columns(COLUMNS, "robustness", is_stored=bool(stored))
        if stored:
            return summarise_stored(file, stored, setups, threat_model, image_count), stored
        selected = [select_first_images(indices, image_count) for indices in labelled]
        # Validate the rows of every setup before appending any.
        completed = [find_completed_images(file, setup, threat_model) for setup in setups]
        arguments = zip(setups, selected, completed, strict=True)
        return [
            _evaluate_model(file, threat_model, *model_arguments) for model_arguments in arguments
        ], None


def _require_labelled_indices(setup: EvaluationSetup) -> list[int]:
    if indices := setup.samples.get_labelled_indices():
        return indices
    reason = f"Accuracy needs labels, and no image has one for {setup.card.name}."
    raise InputError(" ".join([reason, *setup.samples.notes]))


def _evaluate_model(
    file: ResultsFile,
    threat_model: ThreatModel,
    setup: EvaluationSetup,
    selected: list[int],
    completed: set[int],
) -> RobustnessEvaluation:
    pending, counts = [index for index in selected if index not in completed], EvaluationCounts()
    with tqdm(
        desc=setup.name,
        total=len(selected),
        initial=len(selected) - len(pending),
        unit="image",
    ) as progress_bar:
        for images in setup.iter_batches(pending, setup.attacks_per_write, counts, progress_bar):
            file.require_writable()
            file.append_rows(list(_attack_batch(setup, images, threat_model)))
    return read_evaluation(file, setup, threat_model, selected, counts)


def _attack_batch(
    setup: EvaluationSetup,
    images: Mapping[int, Tensor],
    threat_model: ThreatModel,
) -> Iterator[dict[str, object]]:
    """Attack `images`, which are keyed by sample index, and yield one row for each."""
    batch, epsilons = torch.cat(list(images.values())), threat_model.epsilons
    result = robustness(
        setup.model,
        batch,
        setup.samples.labels[list(images)],
        threat_model.norm,
        eps=epsilons,
        quantize=threat_model.quantize,
        reject_class=setup.reject_class,
    )
    predictions = predict_logits(setup.model, batch).argmax(1).tolist()
    # Failed checks have their own column, and are judged over the whole run when it is read.
    obstacles = (str(obstacle) for obstacle in result.obstacles if obstacle.kind != "broken")
    batch_columns = setup.settings | threat_model.columns | {"obstacles": " ".join(obstacles)}
    decided_epsilons = find_robust_epsilon(result.distance, epsilons or ()).tolist()
    for row_index, (sample_index, image) in enumerate(images.items()):
        # NumPy prints a float32 as the shortest text that round-trips.
        draws = [str(distance) for distance in result.draws[row_index].numpy()]
        # Neither a stochastic model's search nor that of a misclassified image stops early.
        is_partial = epsilons and len(draws) == 1 and result.distance[row_index] > 0
        outcome = {
            "answer": predictions[row_index],
            "distance": float(str(result.distance.numpy()[row_index])),
            "broken": int(bool(result.failed_checks[row_index])),
            "failed_check": result.failed_checks[row_index],
            "decided_eps": decided_epsilons[row_index] if is_partial else None,
            "draws": " ".join(draws) if len(draws) > 1 else None,
        }
        yield batch_columns | setup.build_image_columns(sample_index, image) | outcome
