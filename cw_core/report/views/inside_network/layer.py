"""One layer's most changed feature maps or units, at each point of the line from x to x′."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from cw_core.display import colours
from cw_core.display.quantities import format_count, format_number, format_probability
from cw_core.experiments.inside_network.propagation import MAP_COUNT, LayerResponse, Propagation
from cw_core.experiments.inside_network.recording import LOGITS_LAYER
from cw_core.report.formatting import format_class, format_list
from cw_core.report.plotting.frames import Bar, Frame, FrameImage
from cw_core.report.plotting.images import (
    apply_diverging_scale,
    create_thumbnail,
    render_perturbation,
)
from cw_core.report.views.inside_network.depth import format_change

MIN_DEFAULT_MAP_SIDE = 7  # a smaller map shows little structure
MIN_TILE_SIDE = 24  # in pixels; a smaller map is enlarged, so that the gap beside it stays thin


def select_default_layer(propagation: Propagation) -> int:
    """Return the index of the deepest layer with legible maps, else any maps, else the logits."""
    responses = propagation.responses

    def compute_rank(index: int) -> tuple[int, int]:
        side = min(responses[index].shape[1:], default=0)
        return min(side, MIN_DEFAULT_MAP_SIDE), index

    return max(range(len(responses)), key=compute_rank)


def describe_layer(response: LayerResponse) -> str:
    """State the layer's shape, and which part of it the viewer shows."""
    count = len(response.indices)
    if not response.has_maps:
        noun = "logit" if response.layer == LOGITS_LAYER else "unit"
        return (
            f"This layer has {format_count(response.shape[0], noun)} and no spatial map. The bars "
            f"show the {count} that change most at x′."
        )
    channel_count, height, width = response.shape
    grid = f"{height}×{width}"
    if response.is_token_grid:
        grid += " patch tokens, each drawn at its patch’s position (a class token is not drawn)"
    return (
        f"This layer has {format_count(channel_count, 'channel')} of {grid}. The feature maps are "
        f"{'channels' if count > 1 else 'channel'} {format_list([*map(str, response.indices)])}, "
        "in descending order of their change at x′. Each runs from black at its lowest activation "
        "to white at its highest."
    )


def build_layer_frames(
    propagation: Propagation, layer_index: int, class_names: Sequence[str]
) -> list[Frame]:
    """Return a frame for each α, with the inputs beside the layer's maps or bars."""
    response, result = propagation.responses[layer_index], propagation.result
    x = create_thumbnail(result.original[0].cpu())
    delta = create_thumbnail(result.adversarial[0].cpu()) - x
    coloured_delta = render_perturbation(result.delta[0].cpu())
    blank = _colour_differences(torch.zeros(coloured_delta.shape[1:]))
    colour_offset = coloured_delta - blank
    map_images = _build_map_images(response) if response.has_maps else None

    def build_frame(index: int, alpha: float) -> Frame:
        images = [
            FrameImage(x, "x"),
            FrameImage(x, "x + α·δ" if alpha < 1 else "x′", perturbation=(delta, alpha)),
            FrameImage(blank, "α·δ" if alpha < 1 else "δ", perturbation=(colour_offset, alpha)),
        ]
        if map_images:
            images = [each for row in zip(images, map_images[index], strict=True) for each in row]
        confidence, prediction = propagation.logits[index].softmax(0).max(0)
        prediction_text = format_class(class_names, int(prediction))
        return Frame(
            images,
            bars=[] if map_images else _build_unit_bars(response, index, class_names),
            bars_title="" if map_images else "Change from x",
            metrics={
                "prediction": f"{prediction_text} {format_probability(confidence)}",
                "this layer changes by": format_change(propagation.changes[index, layer_index + 1]),
            },
            position_label=f"α = {alpha:.2f}",
        )

    return [build_frame(index, alpha) for index, alpha in enumerate(propagation.alphas.tolist())]


def _build_map_images(response: LayerResponse) -> list[list[FrameImage]]:
    """Return the strips for x, for x + α·δ and for their difference, on scales fixed over α."""
    maps = response.values  # P×channels×h×w
    lowest, highest = maps.amin((0, 2, 3), keepdim=True), maps.amax((0, 2, 3), keepdim=True)
    brightness = (maps - lowest) / (highest - lowest).clamp(min=1e-30)
    differences = maps - maps[0]
    limit = float(differences.abs().max())
    original = FrameImage(_join_tiles(brightness[0, :, None]), "Feature maps of x")
    limit_text = format_number(limit)
    difference_title = f"Difference, from −{limit_text} (purple) to +{limit_text} (green)"
    return [
        [
            original,
            FrameImage(
                _join_tiles(brightness[index, :, None]),
                f"Feature maps of {'x′' if index == len(maps) - 1 else 'x + α·δ'}",
            ),
            FrameImage(
                _join_tiles(_colour_differences(differences[index] / (limit or 1))),
                difference_title if limit else "No difference",
            ),
        ]
        for index in range(len(maps))
    ]


def _colour_differences(differences: Tensor) -> Tensor:
    """Map …×h×w values in [−1, 1] to …×3×h×w on the diverging colour scale."""
    return apply_diverging_scale(differences[..., None, :, :])


def _join_tiles(tiles: Tensor) -> Tensor:
    """Return N×C×h×w `tiles` side by side as one C×H×W image, padded to `MAP_COUNT` tiles."""
    factor = -(-MIN_TILE_SIDE // max(tiles.shape[2:]))
    enlarged = tiles.repeat_interleave(factor, 2).repeat_interleave(factor, 3)
    gap_value = 1.0 if tiles.shape[1] == 1 else 0.6  # the diverging scale is white at 0
    separated = pad(enlarged, (0, 1, 0, 0, 0, 0, 0, MAP_COUNT - len(tiles)), value=gap_value)
    return torch.cat(list(separated), 2)[..., :-1]


def _build_unit_bars(response: LayerResponse, index: int, class_names: Sequence[str]) -> list[Bar]:
    """Return the change of each unit at point `index`, on a scale that is fixed over α."""
    differences = response.values - response.values[0]
    limit = float(differences.abs().max()) or 1
    is_logits = response.layer == LOGITS_LAYER
    return [
        Bar(
            class_names[unit] if is_logits else f"unit {unit}",
            abs(difference) / limit,
            ("+" if difference > 0 else "") + format_number(float(f"{difference:.2g}")),
            f"rgb{colours.LIGHTER if difference > 0 else colours.DARKER}",
        )
        for unit, difference in zip(response.indices, differences[index].tolist(), strict=True)
    ]
