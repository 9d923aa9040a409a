"""Load each model and its samples once for all sessions."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property, partial

import streamlit as st
from torch import Tensor, nn

from cw_core import size_policy
from cw_core.data.labels import UNLABELLED
from cw_core.data.samples import Samples
from cw_core.errors import InputError
from cw_core.experiments.every_target import find_first_index_per_class
from cw_core.experiments.probing import predict_logits
from cw_core.experiments.scales import StepTime, estimate_logit_scale, measure_step_time
from cw_core.locations import PRETRAINED
from cw_core.models.accuracy import CleanAccuracy, measure_accuracy
from cw_core.models.building import build_model, fetch_weights, has_weights_on_disk
from cw_core.models.cards import Card, get_card_version
from cw_core.models.inputs import open_samples
from cw_core.models.loading import load_teacher
from cw_core.models.registry import get_app_model_names
from cw_core.report.plotting.images import create_thumbnail, encode_data_uri
from pages.jobs.cache import memoize_with_lock
from pages.jobs.progress import PROGRESS_INTERVAL_SECONDS, ProgressTracker, run_job

_APPROVED_DOWNLOAD_KEY = "approved_download"

_predict_logits_memoized = memoize_with_lock(predict_logits)


@dataclass(frozen=True)
class LoadedModel:
    """A model with its card, its samples, and values that are computed from them on demand."""

    card: Card
    model: nn.Module
    samples: Samples

    @cached_property
    def first_sample_index(self) -> int:
        """The index of the first readable sample."""
        errors: list[str] = []
        for index, _ in self.samples.iter_readable(range(len(self.samples)), errors):
            return index
        raise InputError(f"No sample of {self.card.name} can be read. {errors[0]}")

    @cached_property
    def accuracy(self) -> CleanAccuracy:
        return measure_accuracy(self.card, self.model, self.samples)

    @cached_property
    def logit_scale(self) -> float:
        return self.card.logit_scale or self._estimate_logit_scale()

    @cached_property
    def _estimate_logit_scale(self) -> Callable[[], float]:
        """A function that runs the model once, however many sessions open it at the same time."""
        return memoize_with_lock(partial(estimate_logit_scale, self.model, self.samples))

    @property
    def step_time(self) -> StepTime:
        image = self.samples.read_image(self.first_sample_index)
        return run_job("Timing the network", measure_step_time, self.model, image)

    @cached_property
    def teacher(self) -> nn.Module:
        return load_teacher(self.card.name)

    @cached_property
    def read_sample(self) -> Callable[[int], Tensor]:
        """A memoized function from a sample's index to its 1×C×H×W image."""
        return memoize_with_lock(self.samples.read_image)

    def compute_logits(self, images: Tensor) -> Tensor:
        if size_policy.CLASSIFY_WITHOUT_SCHEDULER.select(images.shape):
            return _predict_logits_memoized(self.model, images)
        job = partial(predict_logits, self.model, images)
        return ProgressTracker("Classifying", is_short=True).wait_for_result(job)

    def get_label(self, image_name: str) -> int | None:
        """Return the class of the sample with the URL value `image_name`, if it has a valid one."""
        label = int(self.samples.labels[int(image_name)]) if image_name.isdecimal() else UNLABELLED
        return label if 0 <= label < len(self.card.classes) else None

    def get_class_name(self, image_name: str) -> str:
        """Return the name of the image's class, or `image_name` if it has no label."""
        label = self.get_label(image_name)
        return image_name if label is None else self.card.classes[label]

    @cached_property
    def gallery(self) -> dict[int, str]:
        """Thumbnail URIs by sample index: one per class, or the first ten if classes are few."""
        indices = find_first_index_per_class(self.samples.labels)
        if len(indices) < min(5, len(self.samples)):
            indices = list(range(min(10, len(self.samples))))
        return {
            index: encode_data_uri(create_thumbnail(image[0]))
            for index, image in self.samples.iter_readable(indices, [])
        }


def is_bundled(card: Card) -> bool:
    """Return whether `card` comes with the app, and was not added by the server's operator."""
    return card.file.parent == PRETRAINED and card.name not in get_app_model_names()


def approve_download(card: Card) -> None:
    """Allow this session to download the weights of `card`."""
    st.session_state[_APPROVED_DOWNLOAD_KEY] = card.name


def is_loadable(card: Card) -> bool:
    """Return whether the weights of `card` are on disk or may be downloaded.

    A URL alone starts a download only for the operator's own models.
    """
    is_approved = not is_bundled(card) or st.session_state.get(_APPROVED_DOWNLOAD_KEY) == card.name
    return is_approved or has_weights_on_disk(card)


def load_shared_model(card: Card) -> LoadedModel:
    """Return the instance that all sessions share, downloading its weights first if needed."""
    if not has_weights_on_disk(card):
        if not is_loadable(card):
            raise InputError(f"To download the weights of {card.name}, choose it as the network.")
        _download_weights(card)
    return _build_loaded_model(get_card_version(card), card)


def _download_weights(card: Card) -> None:
    """Download with a progress bar. It polls, because the hub's threads cannot call Streamlit."""
    fractions, placeholder, executor = [0.0], st.empty(), ThreadPoolExecutor(1)
    future = executor.submit(fetch_weights, card, fractions.append)
    executor.shutdown(wait=False)  # a widget change interrupts the wait, but not the download
    while wait([future], PROGRESS_INTERVAL_SECONDS).not_done:
        placeholder.progress(fractions[-1], "Downloading the weights, once")
    placeholder.empty()
    future.result()


@st.cache_resource(show_spinner="Loading the network", max_entries=32)
def _build_loaded_model(version: tuple[object, ...], _card: Card) -> LoadedModel:
    """Build the model. The cache key is `version` alone: Streamlit does not hash `_card`."""
    card, model, _ = build_model(_card)
    return LoadedModel(card, model, open_samples(card))
