"""The controls in a page's body: its view, its set of images, and confirmation of a slow job."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import streamlit as st
import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.display.quantities import format_count, format_duration
from cw_core.engine.problem import Norm
from cw_core.errors import InputError
from pages.controls.query_params import QueryParams, make_choice_parser
from pages.controls.settings import AttackSettings, View, ViewConfig
from pages.controls.targets import TARGET_MODES, resolve_target
from pages.jobs.cache import compute_cache_key

SEGMENTED_CONTROL_KWARGS: dict[str, Any] = {"required": True, "label_visibility": "collapsed"}
IMAGE_COUNTS = (10, 30, 100)
BATCH_SIZE = 10
MAX_UNCONFIRMED_SECONDS = 3


def read_view_config(
    params: QueryParams,
    views: Mapping[str, View],
    page_controls: Collection[str],
    default_norm: Norm,
    sample_count: int,
) -> ViewConfig:
    """Read the `view` and `images` parameters, which determine the sidebar's enabled controls.

    Args:
        params: the query parameters.
        views: the page's views by name. The first is the default.
        page_controls: the controls that are enabled unless the view ignores them.
        default_norm: the norm to use if its control is disabled.
        sample_count: the number of the model's samples, which limits the image count.
    """
    view_name = params.read_value("view", make_choice_parser(views), next(iter(views)))
    view, image_count = views[view_name], 1
    if view.supports_many_images:
        parse_count = make_choice_parser(_build_image_count_options(sample_count))
        image_count = int(params.read_value("images", parse_count, "1"))
    enabled_controls = frozenset(page_controls) - {*view.ignored_controls}
    return ViewConfig(views, view_name, enabled_controls, default_norm, image_count)


def _build_image_count_options(sample_count: int) -> dict[str, str]:
    counts = sorted({min(count, sample_count) for count in IMAGE_COUNTS} - {1})
    return {"1": "This image"} | {str(count): f"{count} images" for count in counts}


def select_view(settings: AttackSettings) -> str:
    """Render the view control, and return the selected view's name."""
    labels = {name: view.label for name, view in settings.view_config.views.items()}
    return settings.params.render_choice(
        st.segmented_control, "View", "view", labels, **SEGMENTED_CONTROL_KWARGS
    )


class ImageBatch(NamedTuple):
    images: Tensor  # N×C×H×W
    targets: Tensor | None  # N, if the attacks are targeted
    labels: Tensor | None  # N, if every image has one


@dataclass(frozen=True)
class ImageSet:
    """The input images of an experiment."""

    batches: list[ImageBatch]
    indices: list[int]  # of the samples; empty for the sidebar's single image
    description: str

    def __len__(self) -> int:
        return sum(len(batch.images) for batch in self.batches)

    def build_jobs[Output](self, *functions: Callable[..., Output]) -> list[partial[Output]]:
        """Return a `function(images, targets, labels=…)` job for each batch and then function."""
        return [
            partial(function, images, targets, labels=labels)
            for images, targets, labels in self.batches
            for function in functions
        ]


def build_single_image_set(settings: AttackSettings) -> ImageSet:
    """Return the set that contains only the sidebar's image."""
    batch = ImageBatch(
        settings.image, _stack_classes([settings.target]), _stack_classes([settings.label])
    )
    return ImageSet([batch], [], "this image")


def _stack_classes(classes: list[int | None]) -> Tensor | None:
    """Return `classes` as a tensor, or None if any is None."""
    return None if None in classes else torch.tensor(classes)


def select_images(settings: AttackSettings) -> ImageSet:
    """Render the image count control. Return the sidebar's image, or that many samples."""
    samples = settings.loaded_model.samples
    options = _build_image_count_options(len(samples))
    count_text = settings.params.render_choice(
        st.segmented_control, "Images", "images", options, **SEGMENTED_CONTROL_KWARGS
    )
    if (image_count := int(count_text)) == 1:
        return build_single_image_set(settings)
    targets_by_index = _select_samples(settings, image_count)
    indices, batches = list(targets_by_index), []
    for start in range(0, len(indices), BATCH_SIZE):
        batch_indices = indices[start : start + BATCH_SIZE]
        targets = _stack_classes([targets_by_index[index] for index in batch_indices])
        labels = _stack_classes([settings.loaded_model.get_label(str(i)) for i in batch_indices])
        batches.append(ImageBatch(samples.read_batch(batch_indices), targets, labels))
    description = format_count(len(indices), "image")
    if settings.target is not None:
        class_text = f"“{settings.classes[settings.target]}”"
        description += f", each to {TARGET_MODES.get(settings.target_name, class_text)}"
    return ImageSet(batches, indices, description)


def _select_samples(settings: AttackSettings, image_count: int) -> dict[int, int | None]:
    """Return the targets, by index, of the first samples that are not adversarial already."""
    if "target" not in settings.view_config.enabled_controls:
        return dict.fromkeys(range(image_count))
    samples = settings.loaded_model.samples
    targets_by_index: dict[int, int | None] = {}
    for start in range(0, len(samples), BATCH_SIZE):
        batch_indices = range(start, min(start + BATCH_SIZE, len(samples)))
        batch_logits = settings.loaded_model.compute_logits(samples.read_batch(batch_indices))
        for index, logits in zip(batch_indices, batch_logits, strict=True):
            target = resolve_target(settings.target_name, logits, index)
            prediction, label = int(logits.argmax()), settings.loaded_model.get_label(str(index))
            if label in (None, prediction) if target is None else target != prediction:
                targets_by_index[index] = target
            if len(targets_by_index) == image_count:
                return targets_by_index
    if not targets_by_index and settings.target is None:
        raise InputError("The network already misclassifies every sample. Pick a target class.")
    if not targets_by_index:
        raise InputError(
            f"The network already predicts the target class (target={settings.target_name}) "
            "for every sample. Pick another target."
        )
    return targets_by_index


def confirm_run(
    settings: AttackSettings,
    name: str,
    step_count: float,
    image_count: int = 1,
    always_confirm: bool = False,
) -> bool:
    """Return whether to run a job now. If not, render a button with its estimated duration.

    A job needs a click if it would take `MAX_UNCONFIRMED_SECONDS` or more and
    `size_policy.CONFIRM_SLOW_JOBS` applies. The session remembers each click.

    Args:
        settings: the sidebar's values, with a constant for each that the job does not depend on.
            An empty `image_name` says that it does not depend on the image.
        name: identifies the job, and follows "Run" on the button.
        step_count: the approximate number of optimisation steps per image.
        image_count: the number of images to attack.
        always_confirm: whether to require a click for any model and duration.
    """
    if not always_confirm and not size_policy.CONFIRM_SLOW_JOBS.select(settings.image.shape):
        return True
    seconds = settings.loaded_model.step_time.estimate_seconds(step_count, image_count)
    image = settings.image if settings.image_name and image_count == 1 else None
    target = settings.target if image is not None else settings.target_name
    attack_settings = target, settings.norm, settings.kappa, settings.c, settings.solver
    model_name = settings.loaded_model.card.name
    request = compute_cache_key(
        (name, model_name, image, image_count, *attack_settings, settings.mask)
    )
    confirmed_requests = st.session_state.setdefault("confirmed_runs", set())
    is_fast = not always_confirm and seconds < MAX_UNCONFIRMED_SECONDS
    if is_fast or request in confirmed_requests:
        return True
    st.button(
        f"Run {name} (about {format_duration(max(1, seconds))})",
        type="primary",
        icon=":material/play_arrow:",
        on_click=confirmed_requests.add,
        args=(request,),
    )
    return False
