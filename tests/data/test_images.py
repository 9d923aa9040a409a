import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
import torchvision
from PIL import Image

from cw_core import InputError, attack, load_samples, read_image
from cw_core.data import decoding, images
from cw_core.locations import PRETRAINED
from cw_core.models.registry import load_card

pillow_heif.register_heif_opener()
PHOTO = (
    Image.open(PRETRAINED / "samples" / "imagenet" / "espresso" / "coffee.png")
    .convert("RGB")
    .resize((400, 300))
)


def encode_image(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def encode_rotated_photo(file_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(
        PHOTO.transpose(Image.Transpose.ROTATE_90), file_format, exif=exif.tobytes()
    )


# Orientation 6, and a resolution tag of type ASCII instead of RATIONAL.
MALFORMED_EXIF = (
    b"Exif\0\0II*\0"
    + struct.pack("<IH", 8, 2)
    + struct.pack("<HHII HHI4s I", *(0x0112, 3, 1, 6), *(0x011A, 2, 3, b"72"), 0)
)
ENCODERS = {
    **{
        file_format: lambda file_format=file_format: encode_image(PHOTO, file_format)
        for file_format in ("JPEG", "WEBP", "BMP", "GIF", "TIFF", "HEIF", "AVIF", "PPM")
    },
    "rotated JPEG": lambda: encode_rotated_photo("JPEG"),
    "rotated HEIC": lambda: encode_rotated_photo("HEIF"),
    "JPEG with a depth map": lambda: encode_image(
        PHOTO, "MPO", save_all=True, append_images=[PHOTO]
    ),
    "rotated AVIF": lambda: encode_rotated_photo("AVIF"),
    "rotated TIFF": lambda: encode_rotated_photo("TIFF"),
    "EXIF tag of the wrong type": lambda: encode_image(
        PHOTO.rotate(90, expand=True), "JPEG", exif=MALFORMED_EXIF
    ),
    "corrupt EXIF": lambda: encode_image(PHOTO, exif=b"Exif\0\0noise, and more noise"),
    "empty orientation tag": lambda: encode_image(
        PHOTO, "JPEG", exif=MALFORMED_EXIF[:20] + b"\0" + MALFORMED_EXIF[21:]
    ),
    "palette": lambda: encode_image(PHOTO.quantize(256)),
    "opaque alpha": lambda: encode_image(PHOTO.convert("RGBA")),
    "CMYK": lambda: encode_image(PHOTO.convert("CMYK"), "JPEG"),
    "12 megapixels": lambda: encode_image(PHOTO.resize((4000, 3000)), "JPEG"),
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_all_encodings_of_a_photo_give_the_same_input(encoding, tmp_path):
    (tmp_path / "PHOTO.Png").write_bytes(ENCODERS[encoding]())
    difference = read_image(tmp_path / "PHOTO.Png", "cifar10") - read_image(
        encode_image(PHOTO), "cifar10"
    )
    assert difference.abs().mean() < 0.012


@pytest.mark.parametrize(
    ("file_format", "dtype", "white_level"),
    [
        ("PNG", "u2", 65535),
        *(("TIFF", "u2", white_level) for white_level in (255, 4095)),
        *(("TIFF", "f4", white_level) for white_level in (1, 255, 65535)),
        *(("TIFF", "i4", white_level) for white_level in (255, 65535, 2**31 - 1)),
        ("TIFF", ">u2", 65535),
    ],
)
def test_high_bit_depth_is_scaled_to_8_bit(file_format, dtype, white_level):
    grey = PHOTO.convert("L")
    high_depth = Image.fromarray((np.asarray(grey) / 255 * white_level + 1e-6).astype(dtype))
    assert torch.equal(
        read_image(encode_image(high_depth, file_format), "cifar10"),
        read_image(encode_image(grey), "cifar10"),
    )


@pytest.mark.parametrize("file_format", ["PNG", "PPM"])
def test_dark_16_bit_image_stays_dark(file_format):
    dark = Image.fromarray(np.full((32, 32), 15 * 257, np.uint16))
    assert (read_image(encode_image(dark, file_format), "cifar10") == 15 / 255).all()


def test_long_opaque_screenshot_is_downsampled_and_loses_its_alpha():
    screenshot = encode_image(Image.new("RGBA", (144, 4800), "red"))
    image = decoding.decode_image(screenshot, min_side=100).image
    assert (image.size, image.mode) == ((72, 2400), "RGB")


def test_pillows_pixel_limit_is_left_unchanged(monkeypatch):
    assert Image.MAX_IMAGE_PIXELS < decoding.MAX_PHONE_MEGAPIXELS * 10**6
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2 * decoding.STRIP_PIXEL_COUNT)
    decoding.decode_image(encode_image(Image.new("L", (3000, 2000)), "JPEG"))
    assert Image.MAX_IMAGE_PIXELS == 2 * decoding.STRIP_PIXEL_COUNT


def test_transparency_becomes_white():
    assert read_image(encode_image(Image.new("RGBA", (50, 900))), "cifar10").min() == 1


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_adversarial_example_survives_a_png_round_trip(load_cached_model, name):
    result = attack(load_cached_model(name), load_samples(name)[0][:1], 2, steps=20)
    png = images.encode_png(images.convert_to_pixels(result.adversarial[0]))
    assert torch.equal(read_image(png, name), result.adversarial)
    assert torch.equal(
        read_image(encode_image(Image.open(io.BytesIO(png)).convert("RGBA")), name),
        result.adversarial,
    )


@pytest.mark.parametrize("name", ["ResNet18_Weights", "Inception_V3_Weights"])
@pytest.mark.parametrize("size", [(500, 375), (333, 901), (100, 80)])
def test_crop_matches_torchvision_transforms(name, size):
    transform = getattr(torchvision.models, name).DEFAULT.transforms(mean=[0.0], std=[1.0])
    model = "imagenet-resnet18" if "Res" in name else "imagenet-inception"
    actual = read_image(encode_image(photo := PHOTO.resize(size)), model)
    assert (actual - transform(photo)).abs().max() < 2.5 / 255
    assert torch.equal(
        read_image(images.encode_png(images.convert_to_pixels(actual[0])), model), actual
    )


@pytest.mark.parametrize("name", ["mnist", "cifar10", "imagenet-resnet18"])
@pytest.mark.parametrize("size", [(1, 1), (1, 30_000), (5000, 2), (3, 4)])
def test_tiny_and_thin_images_are_read(name, size):
    assert (
        read_image(encode_image(PHOTO.resize(size)), name).shape[1:] == load_card(name).input_size
    )


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "TIFF", "WEBP"])
def test_first_frame_is_used_and_reported(file_format):
    file = encode_image(PHOTO, file_format, save_all=True, append_images=[PHOTO.rotate(180)])
    result = images.read_preprocessed_image(file, load_card("cifar10").input_format)
    assert (result.image - read_image(encode_image(PHOTO), "cifar10")).abs().mean() < 0.012
    assert "first" in result.notes[0]


def test_downsampling_in_strips_matches_a_single_pass(monkeypatch):
    monkeypatch.setattr(decoding, "STRIP_PIXEL_COUNT", 5000)
    assert (
        decoding.decode_image(encode_image(PHOTO), min_side=42).image.tobytes()
        == PHOTO.reduce(7).tobytes()
    )


def create_png_with_declared_size(width, height):
    """Return a small PNG whose header declares `width` and `height`."""
    png = bytearray(encode_image(PHOTO))
    png[16:24] = struct.pack(">II", width, height)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("create_source", "message"),
    [
        (lambda: b"", "not a PNG"),
        (lambda: b"%PDF-1.7 and so on", "not a PNG"),
        *(
            (lambda file_format=file_format: encode_image(PHOTO, file_format)[:1500], "truncated")
            for file_format in decoding.FORMATS
        ),
        (lambda: create_png_with_declared_size(9000, 9000), "megapixels"),
        (lambda: create_png_with_declared_size(90_000, 90_000), "megapixels"),
        (lambda: create_png_with_declared_size(1, 70_000_000), "1×70,000,000 pixels"),
        (lambda: bytes(decoding.MAX_MEGABYTES * 2**20 + 1), "too large"),
        (lambda: "absent.png", "absent.png cannot be read"),
    ],
)
def test_invalid_file_error_names_the_cause(create_source, message):
    with pytest.raises(InputError, match=message):
        read_image(create_source(), "cifar10")
