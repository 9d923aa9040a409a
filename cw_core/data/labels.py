"""Mapping directory names and stored labels to a model's class indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

UNLABELLED = -1
_NUMBER_PATTERN = re.compile(r"(?:(?:class|label|digit) ?)?(\d{1,6})")

type ClassLookup = dict[str, set[int]]


def read_imagenet_synsets() -> list[str]:
    """Return the WordNet IDs of ImageNet's classes, which name the dataset's directories."""
    return Path(__file__).with_name("imagenet_synsets.txt").read_text(encoding="ascii").split()


def resolve_labels(
    paths: Sequence[tuple[str, ...]],
    classes: Sequence[str],
    empty_path_reason: str = "no class directory",
) -> tuple[list[int], list[str]]:
    """Return each image's class index or UNLABELLED, and notes that explain missing labels.

    A class name takes precedence over a number, so the images in cat/2/ are cats.

    Args:
        paths: for each image, the names of its parent directories, or its stored label alone.
        classes: the model's class names.
        empty_path_reason: explains, in the notes, why an image with an empty path has no label.
    """
    lookup = _build_class_lookup(classes)
    name_matches = {
        path: {index for part in path for index in _match_class_name(part, lookup)}
        for path in set(paths)
    }
    number_matches = {
        path: set(_parse_class_numbers(path))
        for path, matches in name_matches.items()
        if not matches
    }
    all_indices = set[int]().union(*name_matches.values(), *number_matches.values())
    # One-based numbers would make every label off by one, unless the classes are named by them.
    is_one_based = len(classes) in all_indices and 0 not in all_indices

    labels, reason_counts = {}, Counter[str]()
    for path, image_count in Counter(paths).items():
        matches, quoted_path = name_matches[path] or number_matches[path], f"“{'/'.join(path)}”"
        if not matches:
            reason = (
                f"{quoted_path} is not one of the model’s classes" if path else empty_path_reason
            )
        elif len(matches) > 1:
            candidates = " or ".join(f"class {index}" for index in sorted(matches))
            reason = f"{quoted_path} could be {candidates}"
        elif not name_matches[path] and is_one_based:
            reason = (
                f"the numbers run to {len(classes)}, so they are counted from 1, but classes are "
                "counted from 0: subtract 1 from each"
            )
        elif max(matches) >= len(classes):
            reason = f"{quoted_path} is not from 0 to {len(classes) - 1}"
        else:
            labels[path] = max(matches)
            continue
        reason_counts[reason] += image_count
    reasons = [f"{reason} ({count:,})" for reason, count in reason_counts.most_common(5)]
    reasons += ["and others"] * (len(reason_counts) > len(reasons))
    notes = [f"Unlabelled images: {'; '.join(reasons)}."] if reasons else []
    return [labels.get(path, UNLABELLED) for path in paths], notes


def _build_class_lookup(classes: Sequence[str]) -> ClassLookup:
    """Map each exact class name (prefixed by a slash) and each normalised synonym to indices."""
    lookup: ClassLookup = {}
    is_imagenet = len(classes) == 1000 and classes[0].startswith("tench")
    for index, name in enumerate(classes):
        synonyms = re.sub(r" \(\d+\)$", "", name).split(",")
        for key in (f"/{name}", *map(_normalize_name, (name, *synonyms))):
            lookup.setdefault(key, set()).add(index)
    synsets = read_imagenet_synsets() if is_imagenet else []
    return lookup | {synset: {index} for index, synset in enumerate(synsets)}


def _match_class_name(text: str, lookup: ClassLookup) -> set[int]:
    """Match `text` exactly, as a singular or plural, or without a numeric prefix, as in 03_cat."""
    normalized = _normalize_name(text)
    for name in (normalized, re.sub(r"^n?\d+ ", "", normalized)):
        singulars = name.removesuffix("s"), name.removesuffix("es"), re.sub("ies$", "y", name)
        for key in (f"/{text}", name, *singulars, f"{name}s"):
            if key in lookup:
                return lookup[key]
    return set()


def _parse_class_numbers(path: Iterable[str]) -> list[int]:
    matches = (_NUMBER_PATTERN.fullmatch(_normalize_name(part)) for part in path)
    return [int(match[1]) for match in matches if match]


def _normalize_name(name: str) -> str:
    """Normalise case, separators and Unicode, since macOS stores file names decomposed."""
    return re.sub(r"[\s_.-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
