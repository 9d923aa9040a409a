"""Views of the Distillation page."""
