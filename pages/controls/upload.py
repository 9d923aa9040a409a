"""An image that the user uploads or draws. It is stored only in that user's session."""

from typing import NamedTuple

import streamlit as st
import torch
from starlette.formparsers import MultiPartParser
from streamlit.runtime.scriptrunner import get_script_run_ctx
from streamlit.runtime.uploaded_file_manager import UploadedFile
from torch import Tensor

from cw_core.data.decoding import DEFAULT_MIN_SIDE, LIMITS_TEXT, MAX_MEGABYTES, decode_image
from cw_core.data.images import (
    MODE_DESCRIPTIONS,
    PreprocessedImage,
    convert_to_pixels,
    encode_png,
    preprocess_image,
)
from cw_core.data.input_format import InputFormat
from cw_core.errors import InputError
from cw_core.models.cards import Card
from cw_core.models.registry import find_cards
from pages.controls.query_params import get_current_params, update_params
from pages.jobs.cache import compute_digest, value_contains_digest
from pages.jobs.job import discard_results
from pages.rendering import render_text
from pages.viewer import Brush, ImageViewer

_EMPTY_DRAWING = torch.zeros(1, 112, 112)
_USER_IMAGE_KEY = "user_image"
_DIGESTS_KEY = "user_image_digests"  # of every variant of every image since the last removal
_UPLOAD_ERROR_KEY = "upload_error"
_UPLOAD_COUNT_KEY = "upload_count"

# By default, Streamlit's web server spools any upload above 1 MB to a temporary file.
MultiPartParser.spool_max_size = 2 * MAX_MEGABYTES * 2**20


class _UserImage(NamedTuple):
    """The image, preprocessed for the input format of every model, since the file is not kept."""

    variants: dict[InputFormat, list[PreprocessedImage]]  # one per mode, with the active one first
    drawing: Tensor  # the drawing pad's layer, which is empty for an upload


def get_user_image(card: Card) -> Tensor | None:
    """Return the session's image as a 1×C×H×W input for the model of `card`, if there is one."""
    variants = _get_variants(card)
    return variants[0].image if variants else None


def _get_variants(card: Card) -> list[PreprocessedImage]:
    user_image: _UserImage | None = st.session_state.get(_USER_IMAGE_KEY)
    return user_image.variants.get(card.input_format, []) if user_image else []


def _store_user_image(file_bytes: bytes, card: Card, drawing: Tensor = _EMPTY_DRAWING) -> None:
    """Preprocess and select the image. If it is invalid, store the error and keep the old one."""
    formats = {model_card.input_format for model_card in (card, *find_cards()[0].values())}
    min_side = max(DEFAULT_MIN_SIDE, *(2 * max(input_format.shape) for input_format in formats))
    try:
        decoded = decode_image(file_bytes, min_side)
        variants = {
            input_format: [preprocess_image(decoded, input_format)] for input_format in formats
        }
    except InputError as error:
        st.session_state[_UPLOAD_ERROR_KEY] = str(error)
        return
    for input_format, images in variants.items():
        if alternative_mode := images[0].alternative_mode:
            images.append(preprocess_image(decoded, input_format, alternative_mode))
    st.session_state[_USER_IMAGE_KEY] = _UserImage(variants, drawing)
    st.session_state.setdefault(_DIGESTS_KEY, set()).update(
        compute_digest(variant.image) for images in variants.values() for variant in images
    )
    st.session_state[_UPLOAD_ERROR_KEY] = None
    update_params(image="own", images=None)


def _remove_user_image() -> None:
    """Delete the image, those that it replaced, and their cached, pinned or painted results."""
    st.session_state.pop(_USER_IMAGE_KEY, None)
    digests = st.session_state.pop(_DIGESTS_KEY, set())
    for key, value in st.session_state.to_dict().items():
        if value_contains_digest(value, digests):
            del st.session_state[key]
    discard_results(digests)
    if get_current_params().get("image") == "own":
        update_params(image=None)


def render_user_image_input(card: Card) -> None:
    """Render the uploader and, for a digit model, the drawing pad.

    The pad comes first, so that conditional elements cannot shift its position.
    """
    user_image: _UserImage | None = st.session_state.get(_USER_IMAGE_KEY)
    if card.input_format.is_digit:
        _render_drawing_pad(card, user_image.drawing if user_image else _EMPTY_DRAWING)
    with st.container():
        if error_message := st.session_state.get(_UPLOAD_ERROR_KEY):
            render_text(error_message, "error")
    _render_uploader(card)
    if user_image:
        st.button(
            "Remove my image",
            icon=":material/delete:",
            on_click=_remove_user_image,
            width="stretch",
        )


def _render_drawing_pad(card: Card, drawing: Tensor) -> None:
    def store_drawing(layer: Tensor) -> None:
        if layer.any():
            _store_user_image(encode_png(convert_to_pixels(layer)), card, layer)
        else:
            _remove_user_image()

    render_text("Draw a digit", "label")
    tools, presets = {"Draw": 255, "Erase": -255}, {"Clear": _EMPTY_DRAWING}
    ImageViewer("pad", brush=Brush(drawing, tools, 4, store_drawing, presets), max_image_width=225)


def _render_uploader(card: Card) -> None:
    """Render an uploader with a new key for each file, so that a rejected file is not listed."""
    key = f"upload-{st.session_state.setdefault(_UPLOAD_COUNT_KEY, 0)}"

    def store_upload() -> None:
        upload = st.session_state[key]  # a DeletedFile if the callback runs a second time
        if isinstance(upload, UploadedFile) and (context := get_script_run_ctx()):
            _store_user_image(upload.getvalue(), card)
            st.session_state[_UPLOAD_COUNT_KEY] += 1
            context.uploaded_file_mgr.remove_file(context.session_id, upload.file_id)  # type: ignore[attr-defined]

    st.file_uploader(
        "Upload an image",
        key=key,
        help=f"It stays in memory, and only you can see it. The limit is {LIMITS_TEXT}.",
        on_change=store_upload,
        max_upload_size=MAX_MEGABYTES,
    )


def render_preprocessing_notes(card: Card) -> None:
    """Describe how the user's image was preprocessed, with a button for any alternative mode."""
    variants = _get_variants(card)
    for note in variants[0].notes:
        render_text(note, "notice")
    if len(variants) > 1:
        active_text, alternative_text = (MODE_DESCRIPTIONS[variant.mode] for variant in variants)
        with st.container(horizontal=True, vertical_alignment="center"):
            render_text(f"Your file is read {active_text}.", "notice")
            st.button(f"Read it {alternative_text.partition(',')[0]}", on_click=variants.reverse)
