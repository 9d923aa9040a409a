"""`defend` applies each kind of defence correctly, and the adaptive attack circumvents it."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from scipy import ndimage
from torch import nn
from torchvision import transforms

from cw_core import InputError, attack, defend, load_model, load_samples
from tests.engine.conftest import predict_classes

# A NumPy or Pillow function is first called with a tensor, which raises these warnings.
pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__", "ignore:non-inplace resize")
TO_PILLOW, TO_TENSOR = transforms.ToPILImage(), transforms.ToTensor()


@pytest.fixture(scope="module")
def colour_images():
    return load_samples("cifar10")[0][:2]


def apply_defences(images, *defences):
    return defend(nn.Identity(), *defences)(images)


def compress_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=30)
    return Image.open(buffer)


REFERENCE_IMPLEMENTATIONS = {
    "bits:2": lambda x: np.round(x * 3) / 3,
    "median:3": lambda x: ndimage.median_filter(x, (1, 1, 3, 3), mode="nearest"),
    "blur:1": lambda x: ndimage.gaussian_filter(x, (0, 0, 1, 1), mode="mirror", truncate=3),
    "jpeg:30": lambda x: np.stack(
        [TO_TENSOR(compress_jpeg(TO_PILLOW(image))) for image in torch.tensor(x)]
    ),
}


@pytest.mark.parametrize("name", REFERENCE_IMPLEMENTATIONS)
def test_named_defence_matches_reference_implementation(colour_images, digits, name):
    for images in (colour_images, digits[:2]):
        assert np.allclose(
            apply_defences(images, name), REFERENCE_IMPLEMENTATIONS[name](images.numpy()), atol=1e-5
        )


def test_noise_has_the_given_std_and_is_clipped():
    noisy = apply_defences(torch.full((2, 3, 32, 32), 0.5), "noise:0.1")
    assert float(noisy.std()) == pytest.approx(0.1, rel=0.05) and not torch.equal(*noisy)
    assert apply_defences(torch.zeros(1, 1, 8, 8), "noise:1").aminmax() == (0, 1)


class Invert(nn.Module):
    def forward(self, images):
        return 1 - images


INVERT_FUNCTIONS = {
    "module": Invert(),
    "in place": lambda x: x.neg_().add_(1),
    "array": lambda x: 1 - x.astype(np.float64),
    "array of bytes": lambda x: 255 - np.rint(x * 255).astype(np.uint8),
    "tensor, through NumPy": lambda x: torch.from_numpy(1 - x.numpy()),
    "tensor to array": lambda x: 1 - x.numpy(),
    "one tensor": transforms.Compose([TO_PILLOW, ImageOps.invert, TO_TENSOR]),
    "Pillow": ImageOps.invert,
    "Pillow to tensor": transforms.Compose([ImageOps.invert, TO_TENSOR]),
    "Pillow, another mode": lambda image: ImageOps.invert(image).convert("RGBA"),
}


@pytest.mark.parametrize("convention", INVERT_FUNCTIONS)
def test_function_defence_supports_each_calling_convention(colour_images, digits, convention):
    for images in (colour_images, digits[:2]):
        for inputs in (images.clone(), images.clone().requires_grad_()):
            assert torch.allclose(
                apply_defences(inputs, INVERT_FUNCTIONS[convention]), 1 - images, atol=1e-6
            )
            assert torch.equal(inputs, images)


def test_array_function_is_applied_per_image(digits):
    def blur_images(images):
        return ndimage.gaussian_filter(images, 1)

    assert torch.equal(
        apply_defences(digits[:3], blur_images)[:1], apply_defences(digits[:1], blur_images)
    )


def test_defences_apply_in_order_and_outer_defend_applies_first(digits):
    x = digits[:1]
    expected = apply_defences(apply_defences(x, "blur:1"), "bits:1")
    assert not torch.equal(expected, apply_defences(x, "bits:1", "blur:1"))
    assert torch.equal(apply_defences(x, "blur:1", "bits:1"), expected)
    assert torch.equal(apply_defences(x, ["blur:1", "bits:1"]), expected)
    assert torch.equal(defend(defend(nn.Identity(), "bits:1"), "blur:1")(x), expected)


DEFENCE_CHAINS = {
    **{name: [name] for name in ("jpeg:50", "bits:1", "median:3", "blur:1")},
    "NumPy": [lambda x: np.floor(np.asarray(x) * 4) / 4],
    "Pillow": [lambda image: image.filter(ImageFilter.MedianFilter(3))],
    "Pillow, resizing": [lambda image: image.resize((14, 14)), nn.Upsample(28)],
    "chain": ["blur:1", compress_jpeg, "bits:3"],
}


@pytest.mark.parametrize("name", DEFENCE_CHAINS)
def test_adaptive_attack_succeeds(mnist, digits, name):
    model = defend(mnist, *DEFENCE_CHAINS[name])
    result = attack(model, digits[:2], [3, 8], steps=40)
    assert result and predict_classes(model, result.adversarial) == [3, 8]
    assert result.distance.max() < 5
    assert bool(result.obstacles) == (name != "blur:1")


def test_adaptive_attack_keeps_a_true_gradient_whose_first_run_fails():
    """The true gradient stops just before this image's boundary, and BPDA succeeds far from x."""
    model, image = defend(load_model("cifar10"), "median:3"), load_samples("cifar10")[0][3:4]
    naive_distance = attack(model, image, 5, adaptive=False).distance
    assert attack(model, image, 5, steps=200).distance < 1.3 * naive_distance


@pytest.mark.parametrize(
    ("defence", "message"),
    [
        ("gzip", "Choose from: jpeg:50"),
        ("jpeg:0", "from 1 to 100"),
        ("median:4", "an odd integer"),
        ("bits:many", "an integer"),
        ("noise:nan", "a number"),
        (3, "a name.*or a function"),
        (lambda x: None, "must take and return"),
    ],
)
def test_invalid_defence_raises_input_error(mnist, digits, defence, message):
    with pytest.raises(InputError, match=message):
        attack(defend(mnist, defence), digits[:1])
