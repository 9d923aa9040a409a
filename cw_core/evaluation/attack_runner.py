"""Evaluate one attack over many images, resuming from the rows of a results file."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from cw_core.attacks.api import attack
from cw_core.baselines import BASELINES, PAPER_NAMES, baseline
from cw_core.engine.problem import NORMS
from cw_core.engine.result import Result
from cw_core.engine.validation import validate_kappa
from cw_core.errors import InputError
from cw_core.evaluation.cases import CASES, has_few_classes, select_case_distances
from cw_core.evaluation.results_file import ResultsFile, open_results_file
from cw_core.evaluation.results_row import ResultsRow
from cw_core.evaluation.setup import (
    EvaluationCounts,
    EvaluationSetup,
    describe_mismatch,
    raise_on_mismatch,
    select_first_images,
)
from cw_core.evaluation.stored_results import (
    VERSION_1_COLUMNS,
    VERSION_1_SETTING_COLUMNS,
    StoredResults,
    detect_stored_results,
)
from cw_core.experiments.probing import predict_logits
from cw_core.experiments.targets import sample_other_class

ATTACKS: dict[str, Callable[..., Result]] = {
    **{f"cw-{norm}": partial(attack, norm=norm) for norm in NORMS},
    **{name.lower(): partial(baseline, name) for name in BASELINES},
}
COLUMNS = (
    *VERSION_1_COLUMNS,
    *("file", "label", "answer", "defence", "defence_code", "reject_class", "obstacles"),
    *("solver", "network"),
)

type CaseDistances = dict[str, list[float]]  # one distance per image for each case; NaN on failure
type _AttackKey = tuple[str, int | None]  # the "cases" and "target" columns
type _RowValues = dict[str, Any]


class AttackEvaluation(NamedTuple):
    """The result of `evaluate_attack`."""

    distances: CaseDistances
    counts: EvaluationCounts | None  # None for format version 1, which records no labels
    stored: StoredResults | None = None  # set if the results are those of an earlier solver


class _DistanceIndex:
    """The distances in a results file, by image and attack. A duplicated row counts once."""

    def __init__(self) -> None:
        self.by_image: dict[int, dict[_AttackKey, float]] = {}

    def add_row(self, row: ResultsRow) -> None:
        is_success = row.parse_int("success")
        distance = row.parse_float("distance") if is_success else math.nan
        if is_success and not 0 <= distance < math.inf:
            raise row.create_corruption_error("distance")
        if not row["cases"] or not set(row["cases"].split()) <= set(CASES):
            raise row.create_corruption_error("cases")
        key = sys.intern(row["cases"]), row.parse_int("target") if row["target"] else None
        self.by_image.setdefault(row.parse_int("image"), {})[key] = distance

    def get_attacks(self, image_index: int) -> Collection[_AttackKey]:
        return self.by_image.get(image_index, {})

    def group_by_case(self, image_indices: Iterable[int]) -> CaseDistances:
        grouped: CaseDistances = {}
        for image_index in image_indices:
            attacks = self.by_image.get(image_index, {}).items()
            for case in CASES:
                if distances := [distance for (cases, _), distance in attacks if case in cases]:
                    grouped.setdefault(case, []).extend(select_case_distances(case, distances))
        return grouped


def evaluate_attack(
    setup: EvaluationSetup,
    attack_name: str,
    image_count: int | None,
    output_path: Path,
    kappa: float = 0.0,
) -> AttackEvaluation:
    """Attack the first `image_count` samples, appending the missing rows to `output_path`.

    If the file is from an earlier solver, summarise it instead, and run no attack.

    Args:
        setup: the model and its samples.
        attack_name: a key of `ATTACKS`.
        image_count: None selects the default count, or all images of an earlier solver's file.
        output_path: the CSV file, with one row per attack.
        kappa: the margin that a success requires.
    """
    if attack_name not in ATTACKS:
        raise InputError(f"--attack must be one of {', '.join(ATTACKS)}, got {attack_name!r}.")
    validate_kappa(kappa, 1)
    entry = {name.lower(): entry for name, entry in BASELINES.items()}.get(attack_name)
    if entry and (reason := entry.describe_unsupported_shape(setup.card.input_size)):
        raise InputError(reason)
    supports_targets = not entry or entry.supports_targets
    attacks_per_image = _count_attacks_per_image(len(_list_classes(setup)), supports_targets)
    settings = setup.settings | {"attack": attack_name, "kappa": float(kappa)}

    with open_results_file(output_path, COLUMNS) as file:
        stored = detect_stored_results(file)
        if not (stored and stored.is_version_1):
            file.require_columns(COLUMNS, "evaluate", is_stored=bool(stored))
        settings["attack"] = _select_stored_name(file, attack_name)
        if stored:
            return _summarise_stored(file, stored, setup, settings, image_count, attacks_per_image)

        selected = select_first_images(setup.samples.order, image_count)
        completed, check_row = _DistanceIndex(), setup.create_row_checker(settings)
        for row in file.iter_rows():
            raise_on_mismatch(row, check_row(row))
            completed.add_row(row)

        pending = [i for i in selected if len(completed.get_attacks(i)) < attacks_per_image]
        counts = EvaluationCounts()
        run_attack = partial(
            ATTACKS[attack_name], setup.model, kappa=kappa, reject_class=setup.reject_class
        )
        batch_size = max(1, setup.attacks_per_write // attacks_per_image)
        with tqdm(
            desc=f"{setup.name}, {attack_name}",
            total=len(selected),
            initial=len(selected) - len(pending),
            unit="image",
        ) as progress_bar:
            for images in setup.iter_batches(pending, batch_size, counts, progress_bar):
                file.require_writable()
                jobs = list(_iter_pending_jobs(setup, images, supports_targets, completed))
                file.append_rows([settings | row for row in _run_jobs(run_attack, jobs, images)])
        # Reading the file back gives a resumed run the same summary as an uninterrupted one.
        distances = _read_distances(file, selected, counts)
        counts.require_images()
        return AttackEvaluation(distances, counts)


def _select_stored_name(file: ResultsFile, attack_name: str) -> str:
    """Return `attack_name`, or its synonym if `file` has that: "fgsm" resumes a run of "fgs"."""
    stored_name = next((row["attack"] for row in file.iter_rows()), attack_name)
    synonyms = [{name.lower(), paper_name.lower()} for name, paper_name in PAPER_NAMES.items()]
    return stored_name if {stored_name, attack_name} in synonyms else attack_name


def _list_classes(setup: EvaluationSetup) -> list[int]:
    """Return the classes that can be a source or a target: all but the reject class."""
    return [index for index in range(len(setup.card.classes)) if index != setup.reject_class]


def _count_attacks_per_image(class_count: int, supports_targets: bool) -> int:
    if not supports_targets:
        return 1
    return class_count - 1 if has_few_classes(class_count) else 3


def _select_attacks(
    logits: Tensor, classes: Sequence[int], source_class: int, seed: int, supports_targets: bool
) -> list[_AttackKey]:
    """Return the cases and the target of each attack on the image that has `logits`.

    With up to ten `classes`, every other class is a target, and a random one is the average case.
    With more, follow the paper on ImageNet: untargeted, a random class and the least likely class.
    """
    if not supports_targets:
        return [("best", None)]
    random_target = classes[sample_other_class(classes.index(source_class), len(classes), seed)]
    if has_few_classes(len(classes)):
        return [
            ("best average worst" if target == random_target else "best worst", target)
            for target in classes
            if target != source_class
        ]
    other_classes = (target for target in classes if target != source_class)
    least_likely = min(other_classes, key=logits.tolist().__getitem__)
    return [("best", None), ("average", random_target), ("worst", least_likely)]


def _iter_pending_jobs(
    setup: EvaluationSetup,
    images: Mapping[int, Tensor],
    supports_targets: bool,
    completed: _DistanceIndex,
) -> Iterator[_RowValues]:
    """Yield a partial row for each attack on `images` that is not in `completed`."""
    classes = _list_classes(setup)
    batch_logits = predict_logits(setup.model, torch.cat(list(images.values())))
    for (index, image), logits in zip(images.items(), batch_logits, strict=True):
        label, prediction = setup.get_label(index), int(logits.argmax())
        source_class = classes[int(logits[classes].argmax())] if label is None else label
        columns = setup.build_image_columns(index, image)
        columns |= {"source": source_class, "answer": prediction}
        for cases, target in _select_attacks(
            logits, classes, source_class, index, supports_targets
        ):
            if (cases, target) not in completed.get_attacks(index):
                yield columns | {"target": target, "cases": cases}


def _run_jobs(
    run_attack: Callable[..., Result], jobs: list[_RowValues], images: Mapping[int, Tensor]
) -> Iterator[_RowValues]:
    """Yield each job with its outcome."""
    untargeted = [job for job in jobs if job["target"] is None]
    targeted = [job for job in jobs if job["target"] is not None]
    for batch in filter(None, (untargeted, targeted)):
        targets = None if batch is untargeted else [job["target"] for job in batch]
        labels = [job["source"] for job in batch]
        batch_images = torch.cat([images[job["image"]] for job in batch])
        result = run_attack(batch_images, targets, labels=labels)
        obstacles = " ".join(map(str, result.obstacles))
        for job, success, distance in zip(batch, result.success, result.distance, strict=True):
            outcome = {"success": int(success), "distance": float(f"{distance:.6g}")}
            yield job | outcome | {"obstacles": obstacles}


def _read_distances(
    file: ResultsFile, image_indices: list[int], counts: EvaluationCounts
) -> CaseDistances:
    """Return the distances of `image_indices` in `file`, and add those images to `counts`."""
    distance_index, selected = _DistanceIndex(), set(image_indices)
    for row in file.iter_rows():
        if (image_index := row.parse_int("image")) in selected:
            if not distance_index.get_attacks(image_index):
                counts.add_image(row)
            distance_index.add_row(row)
    return distance_index.group_by_case(image_indices)


def _summarise_stored(
    file: ResultsFile,
    stored: StoredResults,
    setup: EvaluationSetup,
    settings: dict[str, object],
    image_count: int | None,
    attacks_per_image: int,
) -> AttackEvaluation:
    """Summarise an earlier solver's `file`, and record any mismatches in `stored`."""
    check_row: Callable[[ResultsRow], str | None]
    if stored.is_version_1:
        expected = {column: settings[column] for column in VERSION_1_SETTING_COLUMNS}
        check_row = partial(describe_mismatch, expected=expected)
    else:
        check_row = setup.create_row_checker(settings | {"solver": stored.solver_version})
    distance_index, mismatch = _DistanceIndex(), None
    for row in file.iter_rows():
        distance_index.add_row(row)
        mismatch = mismatch or check_row(row)
        stored.details = f" ({row['model']}, {row['attack']}, κ = {row['kappa']})"
    if mismatch:
        stored.mismatches.append(f"It was made with other settings: {mismatch}.")
        attacks_per_image = max(map(len, distance_index.by_image.values()))
    if stored.is_version_1 and settings["defence"]:
        stored.mismatches.append("It was made with no defence.")
    if stored.is_version_1 and setup.reject_class is not None:
        stored.mismatches.append("It was made with no reject class.")

    attacks_by_image = distance_index.by_image.items()
    complete = {index for index, attacks in attacks_by_image if len(attacks) >= attacks_per_image}
    if len(complete) < len(attacks_by_image):
        stored.details += ", less an image whose attacks were interrupted"
    counts = EvaluationCounts()
    sampling_order = None if stored.is_version_1 or mismatch else setup.samples.order
    selected = stored.select_images(setup, complete, sampling_order, image_count, counts)
    if stored.is_version_1:
        return AttackEvaluation(distance_index.group_by_case(selected), None, stored)
    return AttackEvaluation(_read_distances(file, selected, counts), counts, stored)
