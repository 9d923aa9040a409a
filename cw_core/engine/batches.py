"""Operations on trees (nested tuples) of tensors that all have one row per image."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors[Tree](function: Callable[..., Any], tree: Tree, *other_trees: Any) -> Tree:
    """Apply `function` to each tensor of `tree` and its counterparts in `other_trees`."""
    if isinstance(tree, Tensor):
        return function(tree, *other_trees)  # type: ignore[no-any-return]
    if isinstance(tree, tuple):
        children = [map_tensors(function, *nodes) for nodes in zip(tree, *other_trees, strict=True)]
        return getattr(tree, "_make", tuple)(children)  # type: ignore[return-value]
    return tree


def select_rows[Tree](tree: Tree, rows: Tensor | slice | int) -> Tree:
    """Index the first dimension of each tensor in `tree` by `rows`."""
    return map_tensors(lambda tensor: tensor[rows], tree)


def replace_rows[Tree](tree: Tree, rows: Tensor, replacement: Tree) -> Tree:
    """Return a copy of `tree` with `replacement`, which has `len(rows)` rows, at `rows`."""
    return map_tensors(lambda old, new: old.index_copy(0, rows, new), tree, replacement)


def find_rows(mask: Tensor) -> Tensor:
    """Return the indices at which `mask`, of shape N or N×1, is true."""
    return mask.flatten().nonzero().flatten()
