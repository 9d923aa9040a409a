"""A few adversarial examples that illustrate a robustness evaluation."""

from cw_core.attacks.api import attack
from cw_core.engine.problem import Norm
from cw_core.engine.result import Result
from cw_core.evaluation.setup import DEFAULT_IMAGE_COUNT, EvaluationSetup
from cw_core.experiments.probing import predict_logits

EXAMPLE_COUNT = 3  # for each model


def attack_examples(
    setup: EvaluationSetup, norm: Norm, image_count: int | None
) -> dict[int, Result]:
    """Attack the first evaluated images that the model classifies correctly.

    A results file holds no images, so these are attacked anew, whether or not they prove robust.

    Returns:
        A single-image result by sample index.
    """
    indices = setup.samples.get_labelled_indices()[: image_count or DEFAULT_IMAGE_COUNT]
    results: dict[int, Result] = {}
    for index, image in setup.samples.iter_readable(indices, []):
        label = setup.get_label(index)
        if int(predict_logits(setup.model, image).argmax()) == label:
            results[index] = attack(
                setup.model, image, norm=norm, labels=label, reject_class=setup.reject_class
            )
        if len(results) == EXAMPLE_COUNT:
            break
    return results
