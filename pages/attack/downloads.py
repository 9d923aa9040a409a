"""The dialog that exports an attack as a figure, images, arrays and Python code."""

from functools import partial

import streamlit as st

from cw_core.data.images import convert_to_pixels, encode_png
from cw_core.display.figure_files import FIGURE_FORMATS, encode_figure
from cw_core.engine.result import Result
from cw_core.report.export import build_python_snippet, encode_npz
from pages.controls import AttackSettings
from pages.jobs.scheduler import select_thread_count
from pages.shell.attacks import get_source_batch


def render_download_button(settings: AttackSettings, result: Result) -> None:
    if st.button("Download", icon=":material/download:", key="downloads"):
        _render_download_dialog(settings, result)


@st.dialog("Download this attack", width="medium")
def _render_download_dialog(settings: AttackSettings, result: Result) -> None:
    # Each file is encoded only when its button is clicked.
    painter = result.create_figure_painter(settings.classes)
    st.caption("The figure x + δ = x′, with its predictions, distances and colour scale:")
    with st.container(horizontal=True):
        for file_format in FIGURE_FORMATS:
            st.download_button(
                f"Figure as {file_format.upper()}",
                partial(encode_figure, painter, file_format),
                f"attack-figure.{file_format}",
                on_click="ignore",
            )
    st.caption("The images at the network’s input size, with their exact pixel values:")
    files = {
        "x′ as PNG": (
            "adversarial.png",
            lambda: encode_png(convert_to_pixels(result.adversarial[0])),
        ),
        "x as PNG": ("x.png", lambda: encode_png(convert_to_pixels(result.original[0]))),
        "Arrays as .npz": ("attack.npz", lambda: encode_npz(result)),
    }
    with st.container(horizontal=True):
        for label, (file_name, encode_file) in files.items():
            st.download_button(label, encode_file, file_name, on_click="ignore")
    sample_index = int(settings.image_name) if settings.image_name.isdecimal() else None
    requirement = "" if sample_index is not None else ", with x.png beside it"
    st.caption(f"The same attack in Python{requirement}:")
    batch = get_source_batch(settings)
    use_single_thread = select_thread_count(settings.image) == 1 and not batch
    model_name = settings.loaded_model.card.name
    snippet = build_python_snippet(
        model_name, sample_index, settings.attack_kwargs, batch, use_single_thread
    )
    st.code(snippet, wrap_lines=True)
