"""Views of the Logit path page."""
