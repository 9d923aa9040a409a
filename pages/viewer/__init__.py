"""The browser component for images, sliders, painting and playback.

    viewer = ImageViewer("name", sliders=[...])  # mounted on the page at once
    viewer.show_frame(frame, compute_drag_preview)  # or show_player, or show_scrubber

The JavaScript in static/ only draws frames and reports pointer input. The frames are defined in
`cw_core.report.plotting.frames`.
"""

from pages.viewer.component import STYLESHEET, ImageViewer
from pages.viewer.inputs import Brush, PointerState, Slider, SliderMark

__all__ = ["STYLESHEET", "Brush", "ImageViewer", "PointerState", "Slider", "SliderMark"]
