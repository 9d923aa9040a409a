"""The paper's architectures (Table I), and the input normalisation layer.

Stored cards refer to these functions by import path, so their names and parameters are fixed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def paper_network(channels: int, side: int, filters: int, units: int) -> nn.Sequential:
    """Build two pairs of unpadded 3×3 convolutions, two dense layers and ten logits.

    Args:
        channels: the number of input channels.
        side: the input's height and width.
        filters: the output channels of the first pair of convolutions. The second has twice that.
        units: the width of each dense layer.
    """

    def build_block(in_channels: int, out_channels: int) -> list[nn.Module]:
        first = nn.Conv2d(in_channels, out_channels, 3)
        second = nn.Conv2d(out_channels, out_channels, 3)
        # ReLU commutes with max-pooling, and processes a quarter of the values after it.
        return [first, nn.ReLU(inplace=True), second, nn.MaxPool2d(2), nn.ReLU(inplace=True)]

    feature_map_side = ((side - 4) // 2 - 4) // 2
    return nn.Sequential(
        *build_block(channels, filters),
        *build_block(filters, 2 * filters),
        nn.Flatten(),
        nn.Linear(2 * filters * feature_map_side**2, units),
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
        nn.Linear(units, units),
        nn.ReLU(inplace=True),
        nn.Linear(units, 10),
    )


def mnist_network() -> nn.Sequential:
    return paper_network(channels=1, side=28, filters=32, units=200)


def cifar10_network() -> nn.Sequential:
    return paper_network(channels=3, side=32, filters=64, units=256)


class Normalise(nn.Module):
    """Compute (x − mean) / std per channel, so that a model takes pixels in [0, 1]."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        scale = 1 / torch.tensor(std, dtype=torch.float32).view(-1, 1, 1)
        self.register_buffer("scale", scale)
        self.register_buffer("shift", -torch.tensor(mean).view(-1, 1, 1) * scale)

    def forward(self, images: Tensor) -> Tensor:
        return torch.addcmul(self.shift, images, self.scale)
