"""Results files of an earlier solver, which are summarised and never modified.

A file of format version 1 is one of them. It records neither the solver, the card's arguments nor
the labels.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cw_core.attacks.api import SOLVER_VERSION
from cw_core.evaluation.results_file import ResultsFile
from cw_core.evaluation.setup import EvaluationCounts, EvaluationSetup

VERSION_1_SETTING_COLUMNS = ("model", "weights", "attack", "kappa")
VERSION_1_COLUMNS = (
    *VERSION_1_SETTING_COLUMNS,
    *("image", "pixels", "source", "target", "cases", "success", "distance"),
)


@dataclass
class StoredResults:
    """The origin of results that were read from such a file, and how they differ from the request.

    Attributes:
        path: the results file.
        solver_version: the version that produced its rows, or None for format version 1.
        details: a phrase that describes the rows, for `message`.
        mismatches: one sentence per difference. It is empty if the file satisfies the request.
    """

    path: Path
    solver_version: int | None
    details: str = ""
    mismatches: list[str] = field(default_factory=list)

    @property
    def is_version_1(self) -> bool:
        return self.solver_version is None

    @property
    def message(self) -> str:
        origin, reason = f"an earlier solver, version {self.solver_version}", ""
        if self.is_version_1:
            origin = "version 1"
            reason = ", and it records neither their version nor the card’s arguments"
        notice = (
            f"{self.path} holds stored results of {origin}{self.details}, and is left as it is. "
            f"It cannot be extended: the attacks have changed since{reason}. "
            "For new results, choose another --out."
        )
        return " ".join([notice, *self.mismatches])

    def select_images(
        self,
        setup: EvaluationSetup,
        stored_indices: Collection[int],
        sampling_order: Sequence[int] | None,
        image_count: int | None,
        counts: EvaluationCounts,
    ) -> list[int]:
        """Return the indices of the images to summarise, and record a mismatch if any is missing.

        Args:
            setup: provides the samples.
            stored_indices: the images for which the file has all rows.
            sampling_order: the order in which the run selected images, or None if it is unknown.
            image_count: the requested number of images, or None for all stored ones.
            counts: receives the read errors of the requested images that the run skipped.
        """
        if image_count is None:
            return sorted(stored_indices)
        order = sorted(stored_indices) if sampling_order is None else sampling_order
        requested = order[:image_count]
        selected = [index for index in requested if index in stored_indices]
        # An unreadable image has no rows even in a finished run. Stop at the first readable one.
        absent = (index for index in requested if index not in stored_indices)
        first_missing = next(setup.samples.iter_readable(absent, counts.read_errors), None)
        if first_missing or len(requested) < image_count:
            self.mismatches.append(
                f"It holds {len(selected):,} complete images, not {image_count:,}."
            )
        return selected


def detect_stored_results(file: ResultsFile) -> StoredResults | None:
    """Return a record if all rows of `file` come from one solver before `SOLVER_VERSION`.

    A file with a later solver, or with several, yields None, and row validation then rejects it.
    """
    columns = set(file.columns)
    if set(VERSION_1_COLUMNS) <= columns and not {"solver", "network"} & columns:
        return StoredResults(file.path, None)
    if "solver" not in columns:
        return None
    versions = {row.parse_int("solver") for row in file.iter_rows()}
    if len(versions) == 1 and min(versions) < SOLVER_VERSION:
        return StoredResults(file.path, min(versions))
    return None
