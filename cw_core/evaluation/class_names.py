"""Resolve a class that the command line gives by name or by index."""

import reprlib
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from cw_core.errors import InputError


def parse_class(
    option: str, text: str, class_names: Sequence[str], aliases: Mapping[str, int] | None = None
) -> int:
    """Return the index of the class that `text` denotes, or raise InputError.

    Args:
        option: the flag that supplied `text`, for the error message.
        text: in order of precedence, a class name in any letter case, a class index, or an alias.
        class_names: the model's class names.
        aliases: maps further lower-case names, such as "runner-up", to class indices.
    """
    if text in class_names:
        return class_names.index(text)
    query, folded_names = text.strip().casefold(), [name.casefold() for name in class_names]
    if query in folded_names:
        return folded_names.index(query)
    # Unlike int, float accepts any number of digits.
    if query.isdecimal() and (index := float(query)) < len(class_names):
        return int(index)
    if aliases and query in aliases:
        return aliases[query]
    substring_matches = [name for name in folded_names if query and query in name]
    suggestions = substring_matches[:3] or get_close_matches(query, folded_names)
    hint = f" Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
    *choices, last_choice = (
        "a class name",
        f"an index from 0 to {len(class_names) - 1}",
        *(aliases or {}),
    )
    raise InputError(
        f"There is no class {reprlib.repr(text)}. {option} must be {', '.join(choices)} or "
        f"{last_choice}.{hint}"
    )


def parse_reject_class(text: str | None, class_names: Sequence[str]) -> int | None:
    """Return the class index for `--reject-class`, or None if it was not given."""
    if text is None:
        return None
    if len(class_names) < 3:
        raise InputError(
            f"--reject-class needs a model with at least 3 classes, got {len(class_names)}."
        )
    return parse_class("--reject-class", text, class_names)
