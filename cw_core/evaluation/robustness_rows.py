"""The rows of a robustness results file: the images that they decide, and their summary."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from cw_core.engine.problem import Norm
from cw_core.evaluation.accuracy import Robustness, create_robustness
from cw_core.evaluation.epsilons import Epsilons, find_robust_epsilon, is_robust_at
from cw_core.evaluation.results_file import ResultsFile
from cw_core.evaluation.results_row import ResultsRow
from cw_core.evaluation.self_checks import CHECKS
from cw_core.evaluation.setup import (
    EvaluationCounts,
    EvaluationSetup,
    describe_mismatch,
    format_model_name,
    raise_on_mismatch,
)
from cw_core.evaluation.stored_results import StoredResults

COLUMNS = (
    *("model", "defence", "norm", "image", "file", "label", "answer", "distance", "broken"),
    *("failed_check", "decided_eps", "draws", "obstacles", "quantize", "reject_class"),
    *("defence_code", "pixels", "solver", "weights", "network"),
)


class ThreatModel(NamedTuple):
    """The permitted perturbations."""

    norm: Norm
    quantize: bool  # true for 8-bit pixels, and false for real-valued ones
    epsilons: Epsilons = None

    @property
    def columns(self) -> dict[str, object]:
        """The values that all rows of a results file share. Rows may decide different ε."""
        return {"norm": self.norm, "quantize": int(self.quantize)}


class RobustnessEvaluation(NamedTuple):
    """The robustness of one model."""

    setup: EvaluationSetup
    robustness: Robustness  # `adversarial` is empty, to bound the memory use
    counts: EvaluationCounts


class _ImageRecord(NamedTuple):
    """What a results file says of one image."""

    draws: np.ndarray
    is_broken: bool
    failed_check: str
    is_complete: bool  # the search ran to its end

    def merge(self, other: _ImageRecord) -> _ImageRecord:
        """Keep the smaller distance, since an image proves each, and any failed check."""
        return _ImageRecord(
            np.minimum(self.draws, other.draws),
            self.is_broken or other.is_broken,
            self.failed_check or other.failed_check,
            self.is_complete or other.is_complete,
        )


def _is_row_of(row: ResultsRow, setup: EvaluationSetup) -> bool:
    expected = {column: setup.settings[column] for column in ("model", "defence")}
    return not row.find_mismatched_column(expected)


def _decides_image(row: ResultsRow, epsilons: Epsilons) -> bool:
    """Return whether `row` gives its image's outcome at each of `epsilons`.

    `decided_eps` is empty after a full search. Otherwise the image is known to be robust up to that
    value and fooled from its distance on, and undecided in between.
    """
    if math.isnan(decided_eps := row.parse_float("decided_eps")):
        return True
    if epsilons is None:
        return False
    distance = torch.tensor(row.parse_float("distance"))
    return not is_robust_at(find_robust_epsilon(distance, epsilons), decided_eps)


def find_completed_images(
    file: ResultsFile, setup: EvaluationSetup, threat_model: ThreatModel
) -> set[int]:
    """Return the indices of the images that `file` decides. Raise InputError on a mismatch."""
    completed, check_row = set(), setup.create_row_checker(setup.settings)
    file_settings = threat_model.columns | {"solver": setup.settings["solver"]}
    for row in file.iter_rows():
        raise_on_mismatch(row, describe_mismatch(row, file_settings))
        if _is_row_of(row, setup):
            raise_on_mismatch(row, check_row(row))
            if _decides_image(row, threat_model.epsilons):
                completed.add(row.parse_int("image"))
    return completed


def read_evaluation(
    file: ResultsFile,
    setup: EvaluationSetup,
    threat_model: ThreatModel,
    image_indices: list[int],
    counts: EvaluationCounts,
) -> RobustnessEvaluation:
    """Read `setup`'s rows for `image_indices`. Several rows of one image count as one."""
    selected, records = set(image_indices), dict[int, _ImageRecord]()
    draw_count = 1
    for row in file.iter_rows():
        if _is_row_of(row, setup) and (index := row.parse_int("image")) in selected:
            if row["failed_check"] not in ("", *CHECKS):
                raise row.create_corruption_error("failed_check")
            record = _ImageRecord(
                _parse_draws(row, draw_count), bool(row.parse_int("broken")), row["failed_check"],
                is_complete=not row["decided_eps"],
            )  # fmt: skip
            draw_count = max(draw_count, len(record.draws))
            if index not in records:
                counts.add_image(row)
            records[index] = records.get(index, record).merge(record)
    counts.require_images()
    draws, broken, failed_checks, are_complete = zip(*records.values(), strict=True)
    stacked = torch.from_numpy(np.stack(np.broadcast_arrays(*draws)))
    result = create_robustness(
        stacked, torch.empty(0), failed_checks, threat_model.norm, threat_model.quantize,
        eps=None if all(are_complete) else threat_model.epsilons,
    )  # fmt: skip
    if "failed_check" not in file.columns:  # its solver judged each image separately
        result = replace(result, broken=torch.tensor(broken))
    return RobustnessEvaluation(setup, result, counts)


def _parse_draws(row: ResultsRow, draw_count: int) -> np.ndarray:
    """Return the row's one distance, or as many draws as the `draw_count` of earlier rows."""
    column = "draws" if row["draws"] else "distance"
    try:
        draws = np.array(row[column].replace(",", ".").split() or ["nan"], np.float32)
    except ValueError as error:
        raise row.create_corruption_error(column) from error
    if not (draws >= 0).all() or (draw_count > 1 and len(draws) not in (1, draw_count)):
        raise row.create_corruption_error(column)
    return draws


def summarise_stored(
    file: ResultsFile,
    stored: StoredResults,
    setups: Sequence[EvaluationSetup],
    threat_model: ThreatModel,
    image_count: int | None,
) -> list[RobustnessEvaluation]:
    """Summarise an earlier solver's `file`, recording in `stored` how it differs from `setups`."""
    if "quantize" not in file.columns:  # its solver had no other threat model
        threat_model = threat_model._replace(quantize=True)
    model_names: dict[str, None] = {}  # an ordered set
    for row in file.iter_rows():
        if mismatch := describe_mismatch(row, threat_model.columns):
            stored.mismatches.append(f"It was made with other settings: {mismatch}.")
            return []
        model_names[format_model_name(row)] = None
    stored.details = f" ({', '.join(model_names)})"

    evaluations = []
    for setup in setups:
        check_row = setup.create_row_checker(setup.settings | {"solver": stored.solver_version})
        stored_indices, mismatch = set(), None
        for row in file.iter_rows():
            if _is_row_of(row, setup):
                if _decides_image(row, threat_model.epsilons):
                    stored_indices.add(row.parse_int("image"))
                mismatch = mismatch or check_row(row)
        if not stored_indices:
            stored.mismatches.append(f"It has no rows for {setup.name}.")
            continue
        if mismatch:
            stored.mismatches.append(f"{setup.name} was evaluated with other settings: {mismatch}.")
        counts = EvaluationCounts()
        order = None if mismatch else setup.samples.get_labelled_indices()
        if selected := stored.select_images(setup, stored_indices, order, image_count, counts):
            evaluations.append(read_evaluation(file, setup, threat_model, selected, counts))
    return evaluations
