"""The logits along the line from x to x′."""

import torch

from cw_core import attack
from cw_core.experiments.logit_path import logit_path


def test_target_logit_is_nearly_linear_and_crossings_lie_on_boundaries(mnist, digits, targets):
    images, targets = digits[:5], targets[:5]
    result = attack(mnist, images, targets, kappa=3)
    paths = [logit_path(mnist, result[index]) for index in range(len(images))]
    assert sum(path.pearson_r for path in paths) / len(paths) > 0.9
    for path, x, delta, target in zip(paths, images, result.delta, targets, strict=True):
        for crossing in (path.source_exit, path.target_entry):
            bracket = torch.stack([x + (crossing.alpha + offset) * delta for offset in (-0.001, 0)])
            prediction_before, prediction_after = mnist(bracket).argmax(1).tolist()
            assert prediction_before != prediction_after == crossing.prediction
        assert path.source_exit.alpha <= path.target_entry.alpha
        assert path.target_entry.prediction == target
