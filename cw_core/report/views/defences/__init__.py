"""Views of the Defences page."""
