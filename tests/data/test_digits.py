import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from cw_core import read_image
from cw_core.data.images import convert_to_pixels, read_preprocessed_image
from cw_core.data.input_format import InputFormat
from tests.data.test_images import encode_image

MNIST_FORMAT = InputFormat((1, 28, 28), is_digit=True)
STROKES = {
    1: [[(50, 0), (48, 100)]],
    2: [[(15, 22), (30, 3), (58, 2), (72, 22), (60, 52), (15, 98), (85, 96)]],
    3: [[(18, 10), (50, 0), (70, 20), (40, 46), (74, 66), (58, 97), (15, 92)]],
    4: [[(25, 0), (12, 58), (85, 58)], [(66, 5), (62, 100)]],
    7: [[(12, 3), (82, 2), (40, 100)]],
}


def draw_digit(digit, background, colour, mode="RGB"):
    image = Image.new(mode, (1200, 900), background)
    for stroke in STROKES[digit]:
        points = [(650 + 3 * x, 200 + 3 * y) for x, y in stroke]
        ImageDraw.Draw(image).line(points, colour, 7, "curve")
    return image


def simulate_photo(digit):
    """Return a JPEG of an off-centre digit with thin strokes, noise, a shadow and a table edge."""
    image = draw_digit(digit, (225, 220, 205), (40, 50, 110))
    ImageDraw.Draw(image).polygon([(0, 0), (90, 0), (50, 900), (0, 900)], (70, 45, 25))
    illumination = np.linspace(1, 0.55, 1200)[None, :, None]
    noise = np.random.default_rng(digit).normal(0, 5, (900, 1200, 1))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(1.5))) * illumination + noise
    return encode_image(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "JPEG")


@pytest.mark.parametrize("digit", STROKES)
def test_drawn_digit_is_classified_correctly(mnist, digit):
    files = [
        simulate_photo(digit),
        encode_image(draw_digit(digit, "black", "white")),
        encode_image(draw_digit(digit, (0, 0, 0, 0), "black", "RGBA")),
        encode_image(draw_digit(digit, (0, 0, 0, 0), "white", "RGBA")),
    ]
    images = torch.cat([read_image(file, "mnist") for file in files])
    assert mnist(images).argmax(1).tolist() == [digit] * 4


def compute_similarity(file, digit):
    """Return the cosine similarity of `file` and a clean drawing of `digit`, both preprocessed."""
    clean = read_image(encode_image(draw_digit(digit, "white", "black")), "mnist")
    return float(torch.cosine_similarity(read_image(file, "mnist").flatten(), clean.flatten(), 0))


@pytest.mark.parametrize("digit", [2, 4])
@pytest.mark.parametrize("variant", ["fading", "fading to the edge", "faint", "ruled", "squared"])
def test_preprocessing_is_invariant_to_contrast_and_ruling(digit, variant):
    contrast = np.asarray(draw_digit(digit, 0, 160, "L"), float)
    if "fading" in variant:
        contrast *= np.interp(np.arange(900), [200, 500], [1, 0.25])[:, None]
        contrast = contrast[:495] if "edge" in variant else contrast
    elif variant == "faint":
        contrast /= 10
    else:
        lines = Image.new("L", (1600, 1600))
        for row in range(0, 1600, 130):
            ImageDraw.Draw(lines).line([0, row, 1600, row], 130, 3)
        lines = np.asarray(lines.rotate(4))
        lines = np.maximum(lines, lines.T) if variant == "squared" else lines
        contrast = np.maximum(contrast, lines[350:1250, 200:1400])
    noise = np.random.default_rng(0).normal(0, 2, contrast.shape)
    image = Image.fromarray((220 - contrast + noise).astype(np.uint8))
    assert compute_similarity(encode_image(image, "BMP"), digit) > 0.85


def test_disconnected_stroke_at_the_border_is_kept():
    image = draw_digit(7, "white", "black").crop((600, 150, 1000, 495))
    ImageDraw.Draw(image).rectangle([0, 240, 400, 255], "white")
    assert compute_similarity(encode_image(image), 7) > 0.85


def scale_to_fill(digit):
    return ImageOps.pad(digit.crop(digit.getbbox()), (28, 28))


DRAWINGS = {
    "dark on white": ImageOps.invert,
    "scaled to fill": scale_to_fill,
    "dark, scaled to fill": lambda digit: ImageOps.invert(scale_to_fill(digit)),
    "one bit": lambda digit: scale_to_fill(digit).point(lambda value: 255 * (value < 128), "1"),
    "in a corner": lambda digit: digit.resize((18, 18)).crop((0, 0, 28, 28)),
    "transparent background": lambda digit: Image.merge("LA", [Image.new("L", (28, 28)), digit]),
}


@pytest.mark.parametrize("variant", DRAWINGS)
def test_28_pixel_drawing_is_normalized_with_exact_as_alternative(mnist, digits, variant):
    files = [
        encode_image(DRAWINGS[variant](Image.fromarray(convert_to_pixels(digit))))
        for digit in digits[:5]
    ]
    results = [read_preprocessed_image(file, MNIST_FORMAT) for file in files]
    assert {(result.mode, result.alternative_mode) for result in results} == {("prepared", "exact")}
    predictions = mnist(torch.cat([result.image for result in results])).argmax(1)
    assert predictions.tolist() == [7, 2, 1, 0, 4]


def test_explicit_mode_overrides_detection(digits):
    pixels = convert_to_pixels(digits[0])
    original, inverted = (encode_image(Image.fromarray(array)) for array in (pixels, 255 - pixels))
    assert torch.allclose(read_image(inverted, "mnist", "exact"), 1 - digits[:1])
    assert read_preprocessed_image(original, MNIST_FORMAT, "prepared").alternative_mode


def test_mnist_digits_without_software_tag_are_read_exactly(digits):
    files = [encode_image(Image.fromarray(convert_to_pixels(digit))) for digit in digits]
    images = [read_preprocessed_image(file, MNIST_FORMAT).image for file in files]
    assert torch.equal(torch.cat(images), digits)


def test_border_of_a_plotted_digit_is_removed(mnist, digits):
    digit = Image.fromarray(convert_to_pixels(digits[0]))
    plot = ImageOps.expand(digit.resize((280, 280), Image.Resampling.NEAREST), 30, 255)
    assert mnist(read_image(encode_image(plot), "mnist")).argmax() == 7


@pytest.mark.parametrize("noise_std", [0, 3, 10])
def test_blank_image_is_reported(noise_std):
    pixels = np.random.default_rng(0).normal(200, noise_std, (640, 640)).astype(np.uint8)
    result = read_preprocessed_image(encode_image(Image.fromarray(pixels)), MNIST_FORMAT)
    assert "No ink" in result.notes[0]
