"""Read one image's activation as spatial feature maps, where its shape has that meaning."""

import math

from torch import Tensor
from torch.nn.functional import avg_pool2d

MAX_MAP_SIDE = 56  # a larger map is average-pooled, to bound the memory and the page's size
MAX_PREFIX_TOKEN_COUNT = 5  # class, distillation and register tokens, before those of the patches
MAX_BATCH_SIZE = 2  # a model that fails on one image gets two copies of it


def arrange_as_maps(activation: Tensor, image_size: tuple[int, int]) -> Tensor | None:
    """Return `activation` as channels×h×w, or None if it has no spatial layout.

    Args:
        activation: N×C×h×w, N×h×w×C, or a vision transformer's N×tokens×C or tokens×N×C.
        image_size: the input's height and width.
    """
    if activation.ndim == 3 and activation.shape[1] <= MAX_BATCH_SIZE < len(activation):
        activation = activation.transpose(0, 1)
    if len(activation) > MAX_BATCH_SIZE or activation.ndim not in (3, 4):
        return None
    if activation.ndim == 3:
        return _arrange_tokens(activation[0], image_size)

    def compute_aspect_error(maps: Tensor) -> float:
        return abs(math.log(maps.shape[1] / maps.shape[2] * image_size[1] / image_size[0]))

    maps = min(activation[0], activation[0].permute(2, 0, 1), key=compute_aspect_error)
    return maps if maps[0].numel() > 1 else None


def _arrange_tokens(tokens: Tensor, image_size: tuple[int, int]) -> Tensor | None:
    """Return tokens×C as C×h×w, if the tokens match a grid of square patches of the image."""
    height, width = image_size
    for patch_side in range(1, min(image_size) // 2 + 1):
        row_count, column_count = height // patch_side, width // patch_side
        prefix_count = len(tokens) - row_count * column_count
        is_tiled = height % patch_side == width % patch_side == 0
        if is_tiled and 0 <= prefix_count <= MAX_PREFIX_TOKEN_COUNT:
            return tokens[prefix_count:].T.reshape(-1, row_count, column_count)
    return None


def downsample_maps(maps: Tensor) -> Tensor:
    """Return channels×h×w `maps` with no side above `MAX_MAP_SIDE`."""
    return avg_pool2d(maps, math.ceil(max(maps.shape[1:]) / MAX_MAP_SIDE), ceil_mode=True)
