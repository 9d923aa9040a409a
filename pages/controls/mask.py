"""The mask of pixels that the attack may change: its `region` parameter and its brush."""

import streamlit as st
import torch
from torch import Tensor

from cw_core.engine.mask_text import decode_mask, encode_mask
from pages.controls.query_params import QueryParams, update_params
from pages.rendering import render_text
from pages.viewer import Brush


def select_mask(params: QueryParams, image: Tensor, is_enabled: bool) -> Tensor | None:
    """Render the mask's size and its Clear button. Return H×W booleans, or None for no mask."""
    height, width = image.shape[-2:]
    mask = params.read_value("region", lambda text: decode_mask(text, (height, width)), None)
    if (mask := convert_layer_to_mask(mask)) is not None and is_enabled:
        size_text = f"{int(mask.sum()):,} of {mask.numel():,} pixels"
        with st.container(horizontal=True, vertical_alignment="center"):
            render_text(f"Mask: {size_text}", "label")
            st.button("Clear", on_click=lambda: update_params(region=None), type="tertiary")
    return mask if is_enabled else None


def convert_layer_to_mask(layer: Tensor | None) -> Tensor | None:
    """Return the H×W mask of a 1×H×W brush layer. An empty layer gives None: all pixels."""
    return layer.view(layer.shape[-2:]) > 0 if layer is not None and layer.any() else None


def build_mask_brush(image: Tensor, mask: Tensor | None) -> Brush:
    """Return the brush that edits the H×W `mask` over the 1×C×H×W `image`."""
    height, width = image.shape[-2:]
    empty_layer = torch.zeros(1, height, width)
    presets = {"Patch": empty_layer.clone()}
    presets["Patch"][:, height // 8 : height // 2, width // 8 : width // 2] = 1
    if 0.3 < (black_pixels := (image[0] == 0).all(0, keepdim=True).float()).mean() < 1:
        presets["Background"] = black_pixels
    presets["None"] = empty_layer

    def store_mask(layer: Tensor) -> None:
        new_mask = convert_layer_to_mask(layer)
        update_params(region=None if new_mask is None else encode_mask(new_mask))

    layer = empty_layer if mask is None else mask[None].float()
    tools = {"Paint": 255, "Erase": -255}
    return Brush(layer, tools, width / 14, store_mask, presets, is_mask=True)
