"""MobileNetV3-Small (Howard et al., 2019), for inference, with timm's parameter names.

The app opens on this network. Importing timm or torchvision for it would take as long as importing
torch. Its layers are so small that their overhead dominates an attack step, so loading the weights
folds each batch normalisation into its convolution.
"""

from collections import OrderedDict
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.fusion import fuse_conv_bn_weights


class _BlockConfig(NamedTuple):
    kernel_size: int
    hidden_channels: int
    out_channels: int
    squeeze_channels: int  # 0 for no squeeze-and-excitation
    stride: int
    activation: type[nn.ReLU | nn.Hardswish] = nn.Hardswish


# The paper's Table 2, after its first block.
_STAGES = (
    (_BlockConfig(3, 72, 24, 0, 2, nn.ReLU), _BlockConfig(3, 88, 24, 0, 1, nn.ReLU)),
    (_BlockConfig(5, 96, 40, 24, 2), *2 * [_BlockConfig(5, 240, 40, 64, 1)]),
    (_BlockConfig(5, 120, 48, 32, 1), _BlockConfig(5, 144, 48, 40, 1)),
    (_BlockConfig(5, 288, 96, 72, 2), *2 * [_BlockConfig(5, 576, 96, 144, 1)]),
)


class _PointwiseConv(nn.Conv2d):
    """A 1×1 convolution as a matrix product, which has less overhead on a CPU."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = False) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)

    def forward(self, features: Tensor) -> Tensor:
        pixels = features.permute(0, 2, 3, 1)
        return linear(pixels, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class _SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeeze_channels: int) -> None:
        super().__init__()
        self.conv_reduce = nn.Conv2d(channels, squeeze_channels, 1)
        self.conv_expand = nn.Conv2d(squeeze_channels, channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        reduce, expand = self.conv_reduce, self.conv_expand
        squeezed = linear(features.mean((2, 3)), reduce.weight.flatten(1), reduce.bias).relu()
        gate = nn.functional.hardsigmoid(linear(squeezed, expand.weight.flatten(1), expand.bias))
        return features * gate[:, :, None, None]


class _Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = super().forward(features)  # type: ignore[no-untyped-call]
        return features + output


def _build_depthwise_conv(channels: int, kernel_size: int, stride: int) -> nn.Conv2d:
    padding = kernel_size // 2
    return nn.Conv2d(channels, channels, kernel_size, stride, padding, groups=channels, bias=False)


def _build_sequence(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _build_inverted_residual(in_channels: int, config: _BlockConfig) -> nn.Sequential:
    channels = config.hidden_channels
    layers = OrderedDict[str, nn.Module](
        conv_pw=_PointwiseConv(in_channels, channels),
        bn1=nn.BatchNorm2d(channels),
        act1=config.activation(),
        conv_dw=_build_depthwise_conv(channels, config.kernel_size, config.stride),
        bn2=nn.BatchNorm2d(channels),
        act2=config.activation(),
    )
    if config.squeeze_channels:
        layers["se"] = _SqueezeExcite(channels, config.squeeze_channels)
    layers["conv_pwl"] = _PointwiseConv(channels, config.out_channels)
    layers["bn3"] = nn.BatchNorm2d(config.out_channels)
    has_skip_connection = config.stride == 1 and in_channels == config.out_channels
    return _Residual(layers) if has_skip_connection else nn.Sequential(layers)


def _fold_batch_norms(network: nn.Module, _incompatible_keys: object) -> None:
    """Merge each batch normalisation into the convolution before it, and remove it."""
    for module in list(network.modules()):
        for (_, conv), (name, norm) in pairwise(list(module.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                assert norm.running_mean is not None and norm.running_var is not None
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps,
                    norm.weight, norm.bias,
                )  # fmt: skip
                delattr(module, name)


def mobilenet_v3_small() -> nn.Sequential:
    """Build the network, for 1,000 classes. Its card refers to this function by import path."""
    channels = 16
    first_block = _build_sequence(
        conv_dw=_build_depthwise_conv(channels, 3, 2),
        bn1=nn.BatchNorm2d(channels),
        act1=nn.ReLU(),
        se=_SqueezeExcite(channels, 8),
        conv_pw=_PointwiseConv(channels, channels),
        bn2=nn.BatchNorm2d(channels),
    )
    stages = [nn.Sequential(first_block)]
    for configs in _STAGES:
        stages.append(nn.Sequential())
        for config in configs:
            stages[-1].append(_build_inverted_residual(channels, config))
            channels = config.out_channels
    last_block = _build_sequence(
        conv=_PointwiseConv(channels, 576), bn1=nn.BatchNorm2d(576), act1=nn.Hardswish()
    )
    network = _build_sequence(
        conv_stem=nn.Conv2d(3, 16, 3, stride=2, padding=1, bias=False),
        bn1=nn.BatchNorm2d(16),
        act1=nn.Hardswish(),
        blocks=nn.Sequential(*stages, nn.Sequential(last_block)),
        global_pool=nn.AdaptiveAvgPool2d(1),
        conv_head=_PointwiseConv(576, 1024, bias=True),
        act2=nn.Hardswish(),
        flatten=nn.Flatten(),
        classifier=nn.Linear(1024, 1000),
    )
    network.register_load_state_dict_post_hook(_fold_batch_norms)
    return network
