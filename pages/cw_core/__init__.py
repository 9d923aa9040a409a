"""A guard against `streamlit run pages/NAME.py`, which would skip the configuration beside app.py.

Only that command puts pages/ on `sys.path`, so a page's `import cw_core` resolves to this package
instead of the library. `st.stop` then ends the page.
"""

import streamlit as st

st.write("This file is one page of C&W Explorer. Stop this server, and start the whole app:")
st.code("streamlit run app.py  # in the project’s directory\ncw-explorer app  # if installed", "sh")
st.stop()
