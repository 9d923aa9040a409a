"""An identifier of the settings that the current script run renders.

Viewers, their frames and their charts reach the browser separately. Each carries this identifier,
so that the browser can tell which of them belong together, and which are stale.
"""

import hashlib

import streamlit as st

_SETTINGS_ID_KEY = "settings_id"


def set_settings_id(*settings: object) -> None:
    """Derive the identifier from the `repr` of `settings`."""
    st.session_state[_SETTINGS_ID_KEY] = hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


def get_settings_id() -> str:
    return st.session_state.get(_SETTINGS_ID_KEY, "")  # type: ignore[no-any-return]
