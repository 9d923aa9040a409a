"""Store a page's settings in the URL's query parameters, so that any state can be linked to.

The session holds a copy, which takes precedence right after a widget change, because the
browser's URL can lag behind rapid input.
"""

import json
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any
from urllib.parse import urlencode

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

from cw_core.errors import InputError

SHARED_PARAM_NAMES = ("model", "image", "target", "norm", "kappa", "c", "solver", "region")
DEFAULT_MODEL = "mnist"

_PARAMS_KEY = "query_params"
_WIDGET_CHANGE_KEY = "has_widget_change"
_STALE_PARAMS_KEY = "stale_params"


def get_current_params() -> dict[str, str]:
    """Return the session's mutable copy of the query parameters."""
    return st.session_state.setdefault(_PARAMS_KEY, {})  # type: ignore[no-any-return]


def get_shared_params() -> dict[str, str]:
    """Return the parameters for a link to another page.

    They always include `model`, because an empty query string would open an example.
    """
    return {"model": DEFAULT_MODEL} | {
        name: text for name, text in get_current_params().items() if name in SHARED_PARAM_NAMES
    }


def update_params(**updates: str | None) -> None:
    """Set parameters from a widget's callback. None restores a parameter's default."""
    merged = get_current_params() | updates
    params = {name: text for name, text in merged.items() if text is not None}
    st.session_state[_PARAMS_KEY] = params or {"model": DEFAULT_MODEL}
    st.session_state[_WIDGET_CHANGE_KEY] = True


def navigate_to_page(page_name: str, updates: Mapping[str, str | None]) -> None:
    """Open a page with the shared parameters and `updates`, in which None removes a parameter.

    `st.switch_page` would first write them to the current page's history entry, which the
    browser's Back button returns to.
    """
    params = get_shared_params() | dict(updates)
    query = urlencode({name: text for name, text in params.items() if text})
    url = json.dumps(f"./{'' if page_name == 'attack' else page_name}?{query}")
    script = f"history.pushState({{}}, '', {url}); dispatchEvent(new PopStateEvent('popstate'))"
    st.html(f"<script>{script}</script>", unsafe_allow_javascript=True)


class QueryParams:
    """The query parameters during one run of a page script.

    Args:
        page_name: the prefix of widget keys.
        on_invalid: receives a warning for each parameter that is discarded.
        get_defaults: returns the parameters to use if the query string is empty.
    """

    def __init__(
        self,
        page_name: str,
        on_invalid: Callable[[str], None],
        get_defaults: Callable[[], dict[str, str]],
    ) -> None:
        self.page_name, self._on_invalid = page_name, on_invalid
        self._has_widget_change = st.session_state.get(_WIDGET_CHANGE_KEY, False)
        self._is_url_synced = False
        if not self._has_widget_change:
            st.session_state[_PARAMS_KEY] = st.query_params.to_dict() or get_defaults()

    def sync_url(self) -> None:
        """Write a widget's change to the URL, as one entry in the browser's history."""
        self._is_url_synced = True
        st.session_state[_WIDGET_CHANGE_KEY] = False
        if self._has_widget_change and st.query_params.to_dict() != get_current_params():
            st.query_params.from_dict(get_current_params())

    def read_value[Value](self, name: str, parse: Callable[[str], Value], default: Value) -> Value:
        """Return the parsed parameter `name`, or `default` if it is absent or invalid.

        `parse` rejects a value by raising an InputError with the reason.
        """
        if name not in get_current_params():
            return default
        try:
            return parse(get_current_params()[name])
        except InputError as error:
            self._discard_param(name, str(error))
            return default

    def discard_unknown_params(self, page_params: Collection[str]) -> None:
        """Remove the parameters that are neither shared nor in `page_params`."""
        for name in sorted(get_current_params().keys() - {*SHARED_PARAM_NAMES, *page_params}):
            self._discard_param(name, "this page has no such setting")

    def _discard_param(self, name: str, reason: str) -> None:
        """Remove the parameter `name`. Warn unless a widget change invalidated it."""
        text = get_current_params().pop(name)
        stale_params = st.session_state.setdefault(_STALE_PARAMS_KEY, set())
        if self._has_widget_change:
            stale_params.add((name, text))
            if self._is_url_synced:
                self.sync_url()
        elif (name, text) not in stale_params:
            self._on_invalid(f"Ignored {name[:30]}={text[:30]} in the link: {reason.rstrip('.')}.")

    def bind_widget(
        self,
        name: str,
        value: object,
        before_update: Callable[[Any], None] | None = None,
        options: object = None,
    ) -> Any:
        """Return the keyword arguments that bind a widget to a query parameter.

        Args:
            name: the parameter, or "parameter/suffix" if several widgets write to it.
            value: the value for the widget to show.
            before_update: receives the widget's new value before the parameter is set.
            options: the widget's options and their labels, if they vary. They become part of its
                key, since a widget keeps its old label for as long as its value is unchanged.
        """
        key = f"{self.page_name}/{name}"
        if options is not None:
            key += f"#{zlib.crc32(repr(options).encode()):x}"
        # Only an assignment sends the value. It is repeated in every run, because a busy browser
        # can receive the next run before it has mounted the widget, which would show its default.
        st.session_state[key] = value

        def on_change() -> None:
            # A viewer's fragment request that overlaps a full rerun carries stale widget values.
            if (context := get_script_run_ctx()) and context.fragment_ids_this_run:
                st.session_state[key] = value
            elif (new_value := st.session_state[key]) is not None:
                if before_update:
                    before_update(new_value)
                update_params(**{name.partition("/")[0]: str(new_value)})

        return {"key": key, "on_change": on_change}

    def render_choice(
        self,
        widget: Callable[..., Any],
        label: str,
        name: str,
        options: Mapping[str, str],
        default: str | None = None,
        **widget_kwargs: Any,
    ) -> str:
        """Render a widget that is bound to the parameter `name`, and return the parameter's value.

        Args:
            widget: a Streamlit function that takes options, such as `st.selectbox`.
            label: the widget's label.
            name: the query parameter.
            options: the label of each value that the parameter can have.
            default: a key of `options`, or None for the first.
            widget_kwargs: passed on to `widget`.
        """
        text = self.read_value(name, make_choice_parser(options), default or next(iter(options)))
        binding = self.bind_widget(name, text, options=options)
        widget(label, list(options), format_func=options.get, **binding, **widget_kwargs)
        return text


def make_choice_parser(options: Collection[str]) -> Callable[[str], str]:
    """Return a parser for `QueryParams.read_value` that accepts only `options`."""

    def parse_choice(text: str) -> str:
        if text not in options:
            raise InputError(f"the choices here are {', '.join(options)}")
        return text

    return parse_choice


def make_number_parser(minimum: float, maximum: float) -> Callable[[str], float]:
    """Return a parser for a number in [`minimum`, `maximum`], rounded to 6 significant digits."""

    def parse_number(text: str) -> float:
        try:
            if minimum <= float(text) <= maximum:
                return abs(float(f"{float(text):g}"))  # abs turns -0 into 0
        except ValueError:
            pass
        raise InputError(f"for this network it must be a number from {minimum:g} to {maximum:g}")

    return parse_number


def is_valid_index(text: str, item_count: int) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 10 and int(text) < item_count
