"""The model, defences and samples of an evaluation, and the columns that identify them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from tqdm import tqdm

from cw_core import size_policy
from cw_core.attacks.api import SOLVER_VERSION
from cw_core.data.labels import UNLABELLED
from cw_core.data.samples import Samples
from cw_core.engine.device import select_device
from cw_core.errors import InputError
from cw_core.evaluation.class_names import parse_reject_class
from cw_core.evaluation.defence_chain import load_defence_chain
from cw_core.evaluation.results_row import ResultsRow, sanitise_text
from cw_core.models.accuracy import CleanAccuracy, measure_accuracy
from cw_core.models.building import build_model, compute_digest
from cw_core.models.cards import Card
from cw_core.models.inputs import open_samples
from cw_core.models.registry import load_card

DEFAULT_IMAGE_COUNT = 100
GPU_BATCH_FACTOR = 16
# For the columns whose values would tell a user nothing.
MISMATCH_DESCRIPTIONS = {
    "weights": "other weights, or another mean or std",
    "network": "another architecture, other arguments or other code",
    "defence_code": "other code or weights for its defence",
    "solver": "another version of the attacks",
    "quantize": "the other threat model (8-bit pixels with --quantize, real-valued ones without)",
    "pixels": "another image, or other preprocessing",
}


@dataclass
class EvaluationCounts:
    """Statistics of the requested images that the results table omits."""

    image_count: int = 0  # excludes unreadable images
    unlabelled_count: int = 0
    misclassified_count: int = 0
    read_errors: list[str] = field(default_factory=list)  # one per unreadable image
    obstacles: dict[str, None] = field(default_factory=dict)  # an ordered set of sentences

    def add_image(self, row: ResultsRow) -> None:
        self.image_count += 1
        if row["label"]:
            self.misclassified_count += row.parse_int("label") != row.parse_int("answer")
        else:
            self.unlabelled_count += 1
        self.obstacles[row["obstacles"]] = None

    def require_images(self) -> None:
        if not self.image_count:
            raise InputError(" ".join(["No image could be read.", *self.read_errors[:3]]))


class EvaluationSetup(NamedTuple):
    """A defended model and the samples on which it is evaluated."""

    card: Card
    model: nn.Module  # includes the defences
    samples: Samples
    clean_accuracy: CleanAccuracy  # of the undefended model
    settings: dict[str, object]  # the columns that depend on neither the attack nor the image
    reject_class: int | None

    @property
    def name(self) -> str:
        return format_model_name(self.settings)

    @property
    def attacks_per_write(self) -> int:
        factor = 1 if select_device().type == "cpu" else GPU_BATCH_FACTOR
        return factor * size_policy.ATTACKS_PER_WRITE.select(self.card.input_size)

    def get_label(self, index: int) -> int | None:
        label = int(self.samples.labels[index])
        return None if label == UNLABELLED else label

    def build_image_columns(self, index: int, image: Tensor) -> dict[str, object]:
        return {
            "image": index,
            "file": self.samples.files[index] if self.samples.files else None,
            "pixels": compute_digest(image),
            "label": self.get_label(index),
        }

    def iter_batches(
        self, indices: Sequence[int], batch_size: int, counts: EvaluationCounts, progress_bar: tqdm
    ) -> Iterator[dict[int, Tensor]]:
        """Yield batches of the readable images among `indices`, keyed by index.

        Read errors are recorded in `counts`. `progress_bar` advances after a batch is processed.
        """
        readable = self.samples.iter_readable(indices, counts.read_errors)
        while batch := dict(islice(readable, batch_size)):
            yield batch
            progress_bar.update(len(batch))

    def create_row_checker(
        self, settings: Mapping[str, object]
    ) -> Callable[[ResultsRow], str | None]:
        """Return a function that describes how a row differs from `settings` or from its image."""

        @lru_cache(maxsize=1)  # an image's rows are consecutive
        def get_expected_columns(index: int) -> dict[str, object]:
            exists = 0 <= index < len(self.samples)
            if images := dict(self.samples.iter_readable([index] if exists else [], [])):
                return {"pixels": compute_digest(images[index]), "label": self.get_label(index)}
            return {"pixels": "missing or unreadable", "label": None}

        def check_row(row: ResultsRow) -> str | None:
            image_columns = get_expected_columns(row.parse_int("image"))
            return describe_mismatch(row, {**settings, **image_columns})

        return check_row


def load_evaluation_setup(
    model_name: str,
    data_path: Path | None = None,
    defences: Sequence[str] = (),
    labels_file: Path | None = None,
    reject_class_text: str | None = None,
) -> EvaluationSetup:
    """Load a model and its samples, and measure its clean accuracy.

    Args:
        model_name: any value that `load_model` accepts.
        data_path: a directory or .npz file that replaces the card's samples.
        defences: specifications such as "jpeg:50" or "module.function".
        labels_file: a CSV of file names and labels, for a directory of images.
        reject_class_text: the name or index of the class by which a detector rejects an image.
    """
    chain = load_defence_chain(defences)
    card, model, architecture_digest = build_model(load_card(model_name))
    reject_class = parse_reject_class(reject_class_text, card.classes)
    settings: dict[str, object] = {
        "model": card.name,
        "weights": compute_digest(*model.state_dict().values()),
        "network": architecture_digest,
        "defence": chain.name,
        "defence_code": chain.code_digest,
        "reject_class": reject_class,
        "solver": SOLVER_VERSION,
    }
    defended_model = chain.wrap_model(model, card.input_size)
    samples = open_samples(card, data_path, labels_file=labels_file)
    if reject_class is not None:
        samples = _exclude_reject_class(samples, reject_class)
    clean_accuracy = measure_accuracy(card, model, samples)
    return EvaluationSetup(card, defended_model, samples, clean_accuracy, settings, reject_class)


def _exclude_reject_class(samples: Samples, reject_class: int) -> Samples:
    """Remove the images labelled `reject_class`, which have no true class, from the order."""
    labels = samples.labels.tolist()
    if not (excluded_count := labels.count(reject_class)):
        return samples
    if excluded_count == len(labels):
        raise InputError(f"Every image is labelled with --reject-class, which is {reject_class}.")
    order = [index for index in samples.order if labels[index] != reject_class]
    note = f"Skipped, as labelled with the reject class: {excluded_count:,}."
    return replace(samples, order=order, notes=[*samples.notes, note])


def format_model_name(columns: Mapping[str, object]) -> str:
    """Return the display name for the "model" and "defence" entries of `columns`."""
    suffix = f" behind {columns['defence']}" if columns["defence"] else ""
    return sanitise_text(f"{columns['model']}{suffix}")


def select_first_images(indices: Sequence[int], image_count: int | None) -> list[int]:
    """Return the first `image_count` of `indices`, or by default up to `DEFAULT_IMAGE_COUNT`."""
    if image_count is not None and not 0 < image_count <= len(indices):
        raise InputError(f"--images must be from 1 to {len(indices)}, got {image_count}.")
    return list(indices[: image_count or DEFAULT_IMAGE_COUNT])


def describe_mismatch(row: ResultsRow, expected: Mapping[str, object]) -> str | None:
    """Describe the first column in which `row` differs from `expected`, if there is one."""
    if not (column := row.find_mismatched_column(expected)):
        return None
    expected_value = "none" if expected[column] in (None, "") else expected[column]
    description = f"its {column} is {row[column] or 'none'}, not {expected_value}"
    return MISMATCH_DESCRIPTIONS.get(column, description)


def raise_on_mismatch(row: ResultsRow, mismatch: str | None) -> None:
    if mismatch:
        raise InputError(
            f"{row.location} was made with other settings: {mismatch}. "
            "Runs with different settings are never mixed, so choose another --out."
        )
