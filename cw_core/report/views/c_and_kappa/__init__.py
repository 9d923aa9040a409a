"""Views of the page on c and κ."""
