import base64
import html
import json
import re
from urllib.parse import parse_qsl

import numpy as np
import pytest
from streamlit.testing.v1 import AppTest

from cw_core import Paper
from cw_core.data.samples import Samples
from cw_core.experiments import design_choices, scales, sweeps
from cw_core.locations import APP_ROOT
from cw_core.size_policy import BySize
from pages import controls
from pages.controls import views
from pages.shell.registry import PAGES_BY_NAME


class PageDriver:
    """Runs a page in a new session through Streamlit's AppTest."""

    def __init__(self, page_name, query=""):
        self.page_name = page_name
        self.app = AppTest.from_file(str(APP_ROOT / "app.py"), default_timeout=120)
        if page_name != "attack":
            self.app.switch_page(PAGES_BY_NAME[page_name].file)
        self.app.query_params.update(parse_qsl(query))
        self.run()

    def run(self):
        self.app.run()
        assert not self.app.exception, self.app.exception[0].stack_trace

    def set_widget(self, widget_type, name, value):
        widgets = {(w.key or "").partition("#")[0]: w for w in getattr(self.app, widget_type)}
        widgets[f"{self.page_name}/{name}"].set_value(value)
        self.run()

    def click_button(self, label_prefix):
        next(button for button in self.app.button if button.label.startswith(label_prefix)).click()
        self.run()

    def update_query_params(self, **params):
        self.app.query_params.update(params)
        self.run()

    @property
    def html_bodies(self):
        return [element.proto.body for element in self.app.main.get("html")]

    def get_text(self, kind="finding"):
        """Return the text of all paragraphs of `kind`. Viewers' summaries count as findings."""
        texts = re.findall(rf'<p class="{kind}"[^>]*>(.*?)</p>', "".join(self.html_bodies))
        frames = self.initial_frames.values() if kind == "finding" else ()
        summaries = [frame["summary"] for frame in frames]
        return " ".join(filter(None, [*summaries, *map(html.unescape, texts)]))

    def parse_number_after(self, prefix):
        """Return the number that follows `prefix` in the findings."""
        match = re.search(re.escape(prefix) + r" ([\d,.]*\d(e−?\d+)?)", self.get_text())
        assert match, self.get_text()
        return float(match[1].replace(",", "").replace("−", "-"))

    @property
    def viewers(self):
        """The merged messages (controls, frames and images) of each viewer, by its name."""
        viewers = {}
        for element in self.app.get("bidi_component"):
            message = json.loads(element.proto.bytes)
            viewers.setdefault(message["name"], {}).update(message)
        return viewers

    @property
    def initial_frames(self):
        """The frame that each viewer shows first, by the viewer's name."""
        return {
            name: viewer["frames"][viewer.get("player", {}).get("start_index", 0)]
            for name, viewer in self.viewers.items()
            if "frames" in viewer
        }

    def get_pixels(self, viewer_name, panel_index):
        """Return an image of a viewer's initial frame, as C×H×W integers in units of 1/255."""
        image_index = self.initial_frames[viewer_name]["images"][panel_index]["image"]
        image = self.viewers[viewer_name]["images"][image_index]
        dtype = "<i2" if image["is_int16"] else "u1"
        pixels = np.frombuffer(base64.b64decode(image["data"]), dtype)
        return pixels.reshape(image["shape"]).astype(int)

    @property
    def table(self):
        """The rows of the first table, each keyed by its first cell."""
        body = next(body for body in self.html_bodies if "<table>" in body)
        rows = [re.findall("<t[dh]>(.*?)</t", row) for row in html.unescape(body).split("<tr>")[2:]]
        return {key: cells for key, *cells in rows}

    @property
    def charts(self):
        return [json.loads(chart.proto.spec) for chart in self.app.get("plotly_chart")]

    def get_curve(self, trace):
        """Return the y values of `trace`, which is a trace or an index into the first chart."""
        y = (self.charts[0]["data"][trace] if isinstance(trace, int) else trace)["y"]
        if isinstance(y, dict):
            y = np.frombuffer(base64.b64decode(y["bdata"]), y["dtype"])
        return np.array(y, float)

    @property
    def run_buttons(self):
        """The buttons that confirm a slow job."""
        pattern = r"Run .+ \(about .+\)"
        return [button for button in self.app.main.button if re.fullmatch(pattern, button.label)]

    def assert_renders_without_errors(self):
        """Assert that there is a finding or a Run button, and no error or undefined value."""
        texts = [self.get_text(kind) for kind in ("finding", "note", "notice")]
        texts += [element.value for element in (*self.app.metric, *self.app.latex)]
        texts += [body for body in self.html_bodies if "<table>" in body]
        assert not re.search(r"\b(nan|inf|None)\b|[=(] ?–", " ".join(texts))
        assert not self.get_text("error")
        assert self.get_text().endswith(".") or (self.run_buttons and not self.get_text())
        for chart, element in zip(self.charts, self.app.get("plotly_chart"), strict=True):
            assert chart["data"] and element.proto.alt
            assert not re.search(r"\b(nan|inf)\b", json.dumps(chart["layout"]))


@pytest.fixture
def open_page():
    return PageDriver


@pytest.fixture
def short_lecture_config(monkeypatch):
    monkeypatch.setattr(
        design_choices, "build_lecture_config", lambda _: Paper(20, 0.2, first_c=1, searches=2)
    )


@pytest.fixture
def reduced_experiments(monkeypatch):
    """Use four images in any image set and three values in a sweep, and skip the target grid."""
    select_samples, confirm_run = views._select_samples, controls.confirm_run

    def confirm_run_except_grid(settings, name, *args, **kwargs):
        return name != "the grid" and confirm_run(settings, name, *args, **kwargs)

    monkeypatch.setattr(views, "_select_samples", lambda settings, _: select_samples(settings, 4))
    monkeypatch.setattr(
        scales, "list_kappa_sweep_values", lambda scale: [0, 10 * scale, 30 * scale]
    )
    monkeypatch.setattr(
        scales, "list_c_sweep_values", lambda scale: [0.01 / scale, 1 / scale, 100 / scale]
    )
    monkeypatch.setattr(
        sweeps, "build_short_search_config", lambda _, c: Paper(20, first_c=c, searches=2)
    )
    monkeypatch.setattr(controls, "confirm_run", confirm_run_except_grid)
    monkeypatch.setattr("cw_core.size_policy.SQUARE_QUERY_COUNT", BySize(100, 100, 100))


@pytest.fixture(autouse=True)
def _limit_accuracy_curve_images(monkeypatch):
    """Use two images for the Defences page's curves."""
    iter_batches = Samples.iter_labelled_batches

    def iter_limited_batches(samples, sample_count, batch_size):
        if sample_count == batch_size:  # `measure_accuracy`, which reads a single batch
            return iter_batches(samples, sample_count, batch_size)
        return iter_batches(samples, 2, 2)

    monkeypatch.setattr(Samples, "iter_labelled_batches", iter_limited_batches)
