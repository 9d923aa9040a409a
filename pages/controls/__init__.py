"""The sidebar and the query parameters: the URL in, settings out."""

from pages.controls.settings import AttackSettings, View
from pages.controls.views import ImageSet, confirm_run, select_images, select_view

__all__ = ["AttackSettings", "ImageSet", "View", "confirm_run", "select_images", "select_view"]
