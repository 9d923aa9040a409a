"""The bar above every page: the app's name, a menu for each group of pages, and a pager."""

from itertools import groupby

import streamlit as st

from pages.controls.query_params import get_shared_params
from pages.shell.registry import PAGE_REGISTRY, Page

APP_NAME = "C&W Explorer"
_BRAND_HTML = '<div class="brand"><i>δ</i><b>C&amp;W Explorer</b></div>'


def render_header(current_page: Page) -> None:
    """Render the bar's contents. Its links carry the shared query parameters."""
    st.html(_BRAND_HTML, width="content")
    with st.container(horizontal=True, width="content", gap=None, key="menus"):
        for group, pages in groupby(PAGE_REGISTRY, lambda page: page.group):
            state = "current" if group == current_page.group else "other"
            # A key that depends on the page closes the menu when one of its links is followed.
            with st.popover(
                group, type="tertiary", key=f"menu-{state}-{current_page.name}-{group}"
            ):
                for page in pages:
                    is_current = page is current_page
                    with st.container(key=f"menu-item-{'current-' * is_current}{page.name}"):
                        render_page_link(page, f"**{page.label}** {page.question}")
    with st.container(horizontal=True, vertical_alignment="center", gap=None, key="pager"):
        position = f"{PAGE_REGISTRY.index(current_page) + 1} of {len(PAGE_REGISTRY)}"
        st.html(f"<b>{current_page.label}</b> <span>{position}</span>", width="content")
        render_page_link(get_adjacent_page(current_page, -1), "Previous page", "chevron_left")
        render_page_link(get_adjacent_page(current_page, 1), "Next page", "chevron_right")


def get_adjacent_page(page: Page, offset: int) -> Page:
    """Return the page that is `offset` positions after `page`, wrapping around at either end."""
    return PAGE_REGISTRY[(PAGE_REGISTRY.index(page) + offset) % len(PAGE_REGISTRY)]


def render_page_link(page: Page, label: str, icon_name: str | None = None) -> None:
    """Render a link to `page` that keeps the shared query parameters."""
    icon = icon_name and f":material/{icon_name}:"
    st.page_link(page.file, label=label, icon=icon, query_params=get_shared_params())
