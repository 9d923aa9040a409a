"""`mask=` restricts every solver's perturbation to the given pixels."""

import pytest
import torch
from torch import nn

from cw_core import Paper, attack, load_samples
from cw_core.engine.mask_text import encode_mask

SOLVER_KWARGS = {
    "fast": {},
    "fixed c": {"c": 20, "solver": Paper(steps=30, learning_rate=0.1)},
    "paper": {"solver": Paper(steps=30, learning_rate=0.1, first_c=1, searches=2)},
}


@pytest.mark.parametrize("norm", ["l2", "l0", "linf"])
@pytest.mark.parametrize("solver", SOLVER_KWARGS)
def test_each_image_changes_only_inside_its_own_mask(norm, solver):
    """The model predicts class 1 if the pixel sum exceeds 5.5, so every pixel has a gradient."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 1))
    nn.init.ones_(model[1].weight), nn.init.constant_(model[1].bias, -5.5)
    images, mask = torch.full((2, 1, 4, 4), 0.2), torch.zeros(2, 4, 4, dtype=torch.bool)
    mask[0, 2:], mask[1, :, 0] = True, True
    result = attack(model, images, 1, norm, mask=mask, **SOLVER_KWARGS[solver])
    assert result and (model(result.adversarial) > 0).all()
    assert not result.delta[:, 0][~mask].any() and torch.equal(result.mask, mask)
    for trace, image_mask in zip(result.trace, mask, strict=True):
        assert (trace.image[:, 0, ~image_mask] == 51).all()
    if solver == "fast":
        pixel_counts = torch.tensor([8, 4])
        expected_distances = {
            "l2": 2.3 / pixel_counts**0.5,
            "l0": torch.tensor(3.0),
            "linf": 2.3 / pixel_counts,
        }
        assert torch.allclose(result.distance, expected_distances[norm], rtol=0.03)


@pytest.mark.parametrize("norm", ["l2", "l0", "linf"])
def test_mask_applies_to_all_channels(load_cached_model, norm):
    mask = torch.zeros(32, 32, dtype=torch.bool)
    mask[8:24, 4:20] = True
    image = load_samples("cifar10")[0][:1]
    result = attack(load_cached_model("cifar10"), image, None, norm, steps=30, mask=mask.numpy())
    assert result and not result.delta[..., ~mask].any()
    assert result.delta.flatten(2).any(2).all()


def test_mask_text_gives_the_same_result_as_its_tensor(mnist, digits):
    mask = torch.zeros(28, 28, dtype=torch.bool)
    mask[8:, 4:24] = True
    expected = attack(mnist, digits[:2], 3, steps=30, mask=mask)
    result = attack(mnist, digits[:2], 3, steps=30, mask=encode_mask(mask))
    assert result and torch.equal(result.adversarial, expected.adversarial)
    assert torch.equal(result.mask, mask.expand(2, 28, 28))


@pytest.mark.parametrize("pixel_count", [0, 1])
def test_too_small_mask_gives_a_failure_and_no_error(mnist, digits, pixel_count):
    mask = torch.arange(784).view(28, 28) < pixel_count
    result = attack(mnist, digits[:1], 3, "l0", steps=20, mask=mask)
    assert not result and result.distance.isnan() and not result.delta[..., ~mask].any()
