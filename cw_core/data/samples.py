"""Labelled images from a directory or a .npz file."""

import os
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cw_core.data.arrays import DATA_FORMATS_TEXT, convert_image_array, read_arrays
from cw_core.data.input_format import InputFormat
from cw_core.data.labels import UNLABELLED, resolve_labels
from cw_core.errors import InputError
lazy from cw_core.data.decoding import IMAGE_SUFFIXES
lazy from cw_core.data.images import read_preprocessed_image
lazy from cw_core.data.label_files import read_labels_file


@dataclass(frozen=True)
class Samples:
    """A dataset whose images are read on demand."""

    labels: Tensor  # a class index or UNLABELLED for each image
    read_image: Callable[[int], Tensor]  # maps an index to 1×C×H×W in [0, 1]
    order: Sequence[int]  # a permutation of the indices; any prefix is a representative sample
    files: Sequence[str] = ()  # relative paths, if the source is a directory
    notes: Sequence[str] = ()  # sentences that explain skipped files and missing labels

    def __len__(self) -> int:
        return len(self.labels)

    def read_batch(self, indices: Sequence[int]) -> Tensor:
        return torch.cat([self.read_image(index) for index in indices])

    def iter_readable(
        self, indices: Iterable[int], errors: list[str]
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each readable image with its index. Append a message to `errors` for the others."""
        for index in indices:
            try:
                yield index, self.read_image(index)
            except InputError as error:
                errors.append(str(error))

    def get_labelled_indices(self) -> list[int]:
        """Return the indices of the images that have a label, in sampling order."""
        labels = self.labels.tolist()
        return [index for index in self.order if labels[index] != UNLABELLED]

    def iter_labelled_batches(
        self, sample_count: int, batch_size: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield images and labels for the first `sample_count` labelled, readable samples."""
        selected = islice(self.iter_readable(self.get_labelled_indices(), []), sample_count)
        while batch := dict(islice(selected, batch_size)):
            yield torch.cat(list(batch.values())), self.labels[list(batch)]


def read_samples(
    source: Path, input_format: InputFormat, classes: Sequence[str], labels_file: Path | None = None
) -> Samples:
    """Open the directory or .npz file `source`, resolving its labels against `classes`.

    For a directory, the CSV `labels_file` replaces the labels that its subdirectories imply.
    """
    if not source.exists():
        raise InputError(f"There is no directory or file {source}.")
    if source.is_dir():
        return _read_directory(source, input_format, classes, labels_file)
    if labels_file:
        raise InputError(
            f"--labels {labels_file} needs a directory of images as --data, got {source}."
        )
    return _read_npz(source, input_format, classes)


def _read_npz(file: Path, input_format: InputFormat, classes: Sequence[str]) -> Samples:
    images, stored_labels = read_arrays(file, "test")
    pixels = convert_image_array(images, input_format.shape, file.name)
    if stored_labels is None:
        labels, notes = [UNLABELLED] * len(pixels), [f"{file.name} has no y_test, so no labels."]
    elif stored_labels.dtype.kind in "SU":
        if stored_labels.dtype.kind == "S":
            stored_labels = np.strings.decode(stored_labels, "utf-8", "replace")
        labels, notes = resolve_labels([(name,) for name in stored_labels.tolist()], classes)
    else:  # a numeric label is a class index, even if the classes have numeric names
        index_names = [f"class {index}" for index in range(len(classes))]
        label_texts = [(f"{label:g}".replace("-", "−"),) for label in stored_labels.tolist()]
        labels, notes = resolve_labels(label_texts, index_names)
    # A file that is sorted by class is stratified like a directory. Any other keeps its order.
    run_count, class_count = len(list(groupby(labels))), len(set(labels))
    is_sorted = class_count > 1 and run_count <= max(class_count, len(labels) / 10)
    order = _build_stratified_order(labels) if is_sorted else range(len(labels))
    return Samples(
        torch.tensor(labels), lambda index: pixels[index][None].contiguous() / 255, order, (), notes
    )


def _read_directory(
    directory: Path, input_format: InputFormat, classes: Sequence[str], labels_file: Path | None
) -> Samples:
    all_files = sorted(file.relative_to(directory) for file in _iter_files(directory))
    files = [file for file in all_files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not files:
        raise InputError(f"There are no images in {directory}. {DATA_FORMATS_TEXT}")
    if labels_file:
        label_texts, notes = read_labels_file(labels_file, directory, files)
        label_paths = [(text,) if text else () for text in label_texts]
        labels, label_notes = resolve_labels(label_paths, classes, f"not in {labels_file.name}")
        notes += label_notes
        all_files = [file for file in all_files if file.name != labels_file.name]
    else:
        # The root's name may be a class name. A numeric one is more likely a run number or a year.
        root_name = directory.resolve().name
        root_path = (root_name,) if root_name in classes or not root_name.isdecimal() else ()
        labels, notes = resolve_labels([file.parent.parts or root_path for file in files], classes)
        if max(labels) == UNLABELLED and not any(file.parent.parts for file in files):
            notes.append("To label them, use one subdirectory per class, or --labels FILE.csv.")
    if skipped := [file for file in all_files if file.suffix.lower() not in IMAGE_SUFFIXES]:
        notes.append(f"Left out, as not named like images: {len(skipped):,}, such as {skipped[0]}.")

    def read_image(index: int) -> Tensor:
        try:
            return read_preprocessed_image(directory / files[index], input_format).image
        except InputError as error:  # its message starts with the file name
            parent_prefix = files[index].as_posix().removesuffix(files[index].name)
            raise InputError(f"{parent_prefix}{error}") from error

    strata = [
        file.parent if label == UNLABELLED else label
        for file, label in zip(files, labels, strict=True)
    ]
    paths = [file.as_posix() for file in files]
    return Samples(torch.tensor(labels), read_image, _build_stratified_order(strata), paths, notes)


def _iter_files(directory: Path) -> Iterator[Path]:
    """Yield every file that is not hidden, following symlinks and visiting each directory once."""

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    visited = set()
    for parent, children, files in os.walk(directory, onerror=raise_input_error, followlinks=True):
        if (resolved := Path(parent).resolve()) in visited:
            children.clear()
            continue
        visited.add(resolved)
        visible = (name for name in children if not name.startswith((".", "__MACOSX")))
        children[:] = sorted(visible, key=lambda name: (Path(parent, name).is_symlink(), name))
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def _build_stratified_order(strata: Sequence[Hashable]) -> list[int]:
    """Return a seeded permutation that is round-robin over `strata`, which has a key per image."""
    shuffled = random.Random(0).sample(range(len(strata)), len(strata))
    indices_by_stratum: dict[Hashable, list[int]] = {}
    for index in shuffled:
        indices_by_stratum.setdefault(strata[index], []).append(index)
    rounds = zip_longest(*indices_by_stratum.values())
    return [index for indices in rounds for index in indices if index is not None]
