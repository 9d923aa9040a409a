"""Views of the Transfer page."""
