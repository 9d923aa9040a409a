"""Select the input image: a sample by thumbnail or by index, a blank image, or an upload."""

import streamlit as st
import torch
from torch import Tensor

from cw_core.errors import InputError
from cw_core.report.plotting.images import create_thumbnail, encode_data_uri
from pages.controls.query_params import QueryParams, is_valid_index, update_params
from pages.controls.upload import get_user_image, render_user_image_input
from pages.jobs.models import LoadedModel
from pages.rendering import render_text

BLANK_IMAGE_VALUES = {"black": 0.0, "white": 1.0}
_BLANK_THUMBNAILS = {
    name: encode_data_uri(torch.full((1, 28, 28), value))
    for name, value in BLANK_IMAGE_VALUES.items()
}


def load_image(image_name: str, loaded_model: LoadedModel) -> Tensor:
    """Return the 1×C×H×W image that has the URL value `image_name`."""
    if image_name in BLANK_IMAGE_VALUES:
        return torch.full((1, *loaded_model.card.input_size), BLANK_IMAGE_VALUES[image_name])
    if image_name == "own" and (user_image := get_user_image(loaded_model.card)) is not None:
        return user_image
    return loaded_model.read_sample(int(image_name))


def select_image(
    params: QueryParams, loaded_model: LoadedModel, image_count: int, is_shown: bool = True
) -> str:
    """Render the image controls if `is_shown`, and return the value of the `image` parameter.

    If `image_count` is above 1, no image is shown as selected, and selecting one resets the count.
    """
    sample_count, user_image = len(loaded_model.samples), get_user_image(loaded_model.card)

    def parse_image_name(text: str) -> str:
        if text == "own" and user_image is None:
            raise InputError("a link cannot carry an uploaded or drawn image, so here is a sample")
        if text in ("own", *BLANK_IMAGE_VALUES):
            return text
        if not is_valid_index(text, sample_count):
            raise InputError(f"it must be black, white or an index from 0 to {sample_count - 1}")
        loaded_model.read_sample(int(text))  # raises InputError if the file is corrupt
        return str(int(text))

    def reset_image_count(_: object) -> None:
        if image_count > 1:
            update_params(images=None)

    image_name = params.read_value("image", parse_image_name, str(loaded_model.first_sample_index))
    if not is_shown:
        return image_name
    selected_name = image_name if image_count == 1 else ""
    selected_index = int(selected_name) if selected_name.isdecimal() else None
    render_text(
        "Image" if selected_name else f"Images: {image_count} samples, or pick one", "label"
    )
    upload_column, index_column = st.columns([6, 5], gap="xsmall")
    with upload_column.popover("Your own", width="stretch"), st.container(key="user-image"):
        render_user_image_input(loaded_model.card)
    index_column.number_input(
        "Image number",
        min_value=0,
        max_value=sample_count - 1,
        value=None,
        step=1,
        placeholder=f"0 to {sample_count - 1}",
        icon=":material/tag:",
        label_visibility="collapsed",
        **params.bind_widget("image/index", selected_index, reset_image_count),
    )
    thumbnails = {str(index): uri for index, uri in loaded_model.gallery.items()}
    thumbnails |= _BLANK_THUMBNAILS
    if user_image is not None:
        thumbnails["own"] = encode_data_uri(create_thumbnail(user_image[0]))
    selected_thumbnail = selected_name if selected_name in thumbnails else None
    with st.container(key="gallery"):
        st.pills(
            "Image",
            list(thumbnails),
            format_func=lambda name: f"![Image {name}]({thumbnails[name]})",
            label_visibility="collapsed",
            **params.bind_widget(
                "image/gallery", selected_thumbnail, reset_image_count, thumbnails
            ),
        )
    return image_name
