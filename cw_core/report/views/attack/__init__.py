"""Views of the Attack page."""
