"""The layout around every page's body: header, title, sidebar, notices and footer."""

from collections.abc import Callable, Mapping
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from cw_core.errors import InputError
from cw_core.models.cards import Card
from cw_core.models.registry import find_cards
from pages.controls import AttackSettings, View
from pages.controls.examples import get_default_params
from pages.controls.networks import confirm_download, select_model
from pages.controls.query_params import QueryParams, get_current_params
from pages.controls.sidebar import select_attack_settings
from pages.controls.upload import render_preprocessing_notes
from pages.controls.views import read_view_config
from pages.jobs.cache import compute_digest
from pages.jobs.models import is_bundled, load_shared_model
from pages.jobs.progress import record_page_run
from pages.jobs.scheduler import set_thread_count
from pages.rendering import render_text
from pages.rendering.settings_id import set_settings_id
from pages.shell.course import render_course_menus
from pages.shell.glossary import build_glossary_script
from pages.shell.header import APP_NAME, get_adjacent_page, render_header, render_page_link
from pages.shell.lessons import LESSONS
from pages.shell.registry import PAGE_REGISTRY, PAGES_BY_NAME, Page
from pages.viewer import STYLESHEET

_DIRECTORY = Path(__file__).parent
_PAGE_STYLESHEET = "".join(
    (_DIRECTORY / name).read_text("utf-8") for name in ("style.css", "header.css", "sidebar.css")
)
_PAGE_SCRIPT = build_glossary_script() + "".join(
    (_DIRECTORY / name).read_text("utf-8")
    for name in ("save_svg.js", "clicks.js", "tooltips.js", "running_icon.js", "reconnection.js")
)


def run_page(
    name: str,
    render: Callable[[AttackSettings], None],
    page_params: tuple[str, ...] = (),
    views: Mapping[str, View] | None = None,
) -> None:
    """Render a page inside the shared layout.

    Args:
        name: the page's name in `PAGE_REGISTRY`.
        render: renders the body. An InputError that it raises is shown above the body.
        page_params: the page's query parameters other than the shared ones. `view` and `images`
            are implied if there are `views`.
        views: the page's views by name, if it has several or needs to configure its only one.
    """
    set_thread_count(1)
    record_page_run(name)
    page = PAGES_BY_NAME[name]
    st.set_page_config(f"{page.label} · {APP_NAME}", "🎯", layout="wide")
    # `st.html` loads lazily, and a busy browser would then stay unstyled until the run ends.
    st.markdown(
        f'<style id="page-style">{_PAGE_STYLESHEET}{STYLESHEET}</style>', unsafe_allow_html=True
    )
    st.html(f'<script id="page-script">{_PAGE_SCRIPT}</script>', unsafe_allow_javascript=True)
    header = st.container(horizontal=True, vertical_alignment="center", gap=None, key="header")
    st.title(page.question, anchor=False)
    notices = st.container(key="notices")

    def render_error(message: str) -> None:
        with notices:
            render_text(message, "error")

    cards, card_errors = find_cards()
    params = QueryParams(name, render_error, lambda: get_default_params(name, cards))
    params.discard_unknown_params((*page_params, *(("view", "images") if views else ())))
    views = views or {"": View("", supports_many_images="images" in page_params)}
    for message in card_errors:
        render_error(message)
    try:
        try:
            settings = _render_sidebar(page, params, cards, views, notices)
        finally:
            params.sync_url()
            with header:
                render_header(page)
        if settings:
            set_settings_id(
                name, sorted(get_current_params().items()), compute_digest(settings.image)
            )
            with notices:
                _render_input_notes(settings)
                _render_lesson_answer(page)
            with st.container():
                render(settings)
    except InputError as error:
        render_error(str(error))
    _render_footer(page)


def _render_sidebar(
    page: Page,
    params: QueryParams,
    cards: Mapping[str, Card],
    views: Mapping[str, View],
    notices: DeltaGenerator,
) -> AttackSettings | None:
    """Return the sidebar's values, or None if the model's download is not yet approved."""
    with st.sidebar:
        card = select_model(params, cards)
    with notices:
        if not confirm_download(card):
            return None
        loaded_model = load_shared_model(card)
    view_config = read_view_config(
        params, views, page.enabled_controls, page.default_norm, len(loaded_model.samples)
    )
    with st.sidebar:
        return select_attack_settings(params, loaded_model, view_config)


def _render_input_notes(settings: AttackSettings) -> None:
    """Show the clean accuracy of an operator's model, and the preprocessing of a user's image."""
    loaded_model = settings.loaded_model
    if not is_bundled(loaded_model.card):
        accuracy = loaded_model.accuracy
        if accuracy.is_suspiciously_low:
            render_text(accuracy.summary, "error")
        with st.sidebar:
            render_text(" ".join([accuracy.summary, *loaded_model.samples.notes]), "note")
    if settings.image_name == "own" and settings.view_config.image_count == 1:
        render_preprocessing_notes(loaded_model.card)


def _render_lesson_answer(page: Page) -> None:
    """If the query parameters are those of a lesson, show its answer."""
    for lesson in LESSONS.get(page.name, ()):
        if lesson.query_params == get_current_params():
            render_text(f"{lesson.question} {lesson.answer}", "notice")


def _render_footer(page: Page) -> None:
    """Render the lessons' questions, the course's menus and a link to the next page."""
    if lessons := LESSONS.get(page.name):
        st.subheader("Guess first, then find out", anchor=False)
        columns = st.container(key="lessons").columns(len(lessons), border=True)
        for column, lesson in zip(columns, lessons, strict=True):
            column.write(lesson.question)
            column.page_link(
                page.file,
                label="Find out",
                icon=":material/science:",
                query_params=lesson.query_params,
            )
    next_page = get_adjacent_page(page, 1)
    label = f"{'Start again' if next_page is PAGE_REGISTRY[0] else 'Next'}: {next_page.question}"
    with st.container(key="next-page", horizontal=True, vertical_alignment="center"):
        render_course_menus()
        st.space("stretch")
        render_page_link(next_page, label, "arrow_forward")
