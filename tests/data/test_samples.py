import gzip
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from cw_core import InputError
from cw_core.data.input_format import InputFormat
from cw_core.data.samples import read_samples
from cw_core.models.registry import load_card

INPUT_FORMAT = InputFormat((3, 2, 2))
CLASSES = ("cat", "puppy", "school bus", "Café")


def create_directory_samples(root, *names, classes=CLASSES):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(root / name, "PNG")
    return read_samples(root, INPUT_FORMAT, classes)


@pytest.mark.parametrize(
    ("directory", "label"),
    [
        *(("Cats", 0), ("puppies", 1), ("school_buses", 2), ("School-Bus", 2), ("Cafe\u0301", 3)),
        *(("2", 2), ("002", 2), ("class_2", 2), ("07.cat", 0)),
        *(("val/puppy", 1), ("puppy/indoors", 1), ("puppy/2", 1), ("test/3", 3)),
    ],
)
def test_directory_name_determines_the_label(tmp_path, directory, label):
    samples = create_directory_samples(tmp_path, f"{directory}/a.png")
    assert samples.labels.tolist() == [label] and not samples.notes


@pytest.mark.parametrize(
    ("directories", "reason"),
    [
        (["horse"], "“horse” is not one of the model’s classes (1)"),
        (["9"], "not from 0 to 3"),
        (["1", "2", "3", "4"], "counted from 0"),
        (["cat/puppy"], "could be class 0 or class 1"),
    ],
)
def test_note_explains_a_missing_label(tmp_path, directories, reason):
    samples = create_directory_samples(
        tmp_path, *(f"{directory}/a.png" for directory in directories)
    )
    assert (samples.labels == -1).all() and reason in samples.notes[0]


def test_imagenet_synset_directories_are_labels(tmp_path):
    classes = load_card("imagenet-resnet18").classes
    samples = create_directory_samples(
        tmp_path, "n01440764/a.JPEG", "n03888257/a.JPEG", classes=classes
    )
    assert [classes[label] for label in samples.labels] == ["tench", "parachute"]


def test_symlinks_are_followed_and_hidden_directories_are_skipped(tmp_path):
    create_directory_samples(tmp_path / "elsewhere", "a.png")
    hidden = ".ipynb_checkpoints/a.png", "cat/.ipynb_checkpoints/a.png", "__MACOSX/cat/a.png"
    create_directory_samples(tmp_path / "data", "cat/a.png", "cat/._a.png", *hidden)
    (tmp_path / "data" / "puppy").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "cat" / "loop").symlink_to(tmp_path / "data")
    samples = create_directory_samples(tmp_path / "data")
    assert dict(zip(samples.files, samples.labels, strict=True)) == {
        "cat/a.png": 0,
        "puppy/a.png": 1,
    }


def create_npz_samples(tmp_path, labels, images=None):
    images = np.zeros((len(labels), 2, 2, 3), np.uint8) if images is None else images
    np.savez(tmp_path / "data.npz", x_test=images, y_test=labels)
    return read_samples(tmp_path / "data.npz", INPUT_FORMAT, CLASSES)


def test_order_is_stratified_by_class(tmp_path):
    directory_samples = create_directory_samples(
        tmp_path, *(f"{label}/{index}.png" for label in range(4) for index in range(9))
    )
    for samples in (directory_samples, create_npz_samples(tmp_path, np.repeat(range(4), 9))):
        assert sorted(samples.order) == list(range(36))
        assert samples.labels[samples.order[:8]].bincount().tolist() == [2] * 4
    assert list(create_npz_samples(tmp_path, [0, 1, 0, 3, 1]).order) == list(range(5))


def test_labelled_batches_skip_unlabelled_and_unreadable_images(tmp_path):
    names = "cat/a.png", "cat/b.png", "puppy/a.png", "puppy/b.png", "horse/a.png"
    samples = create_directory_samples(tmp_path, *names)
    (tmp_path / "cat" / "b.png").write_bytes(b"")
    assert {samples.files[index] for index in samples.get_labelled_indices()} == set(names[:4])
    batches = list(samples.iter_labelled_batches(sample_count=5, batch_size=2))
    assert [len(images) for images, _ in batches] == [2, 1]
    assert sorted(torch.cat([labels for _, labels in batches]).tolist()) == [0, 1, 1]
    assert [len(images) for images, _ in samples.iter_labelled_batches(2, 5)] == [2]


@pytest.mark.parametrize(
    "labels", [[2.0, 0.0], [[2], [0]], ["school bus", "cat"], [b"2", b"cats"], np.eye(4)[[2, 0]]]
)
def test_all_label_encodings_give_the_same_labels(tmp_path, labels):
    assert create_npz_samples(tmp_path, labels).labels.tolist() == [2, 0]


def test_note_explains_labels_out_of_range(tmp_path):
    samples = create_npz_samples(tmp_path, [0, 7, -1, 1.5])
    assert samples.labels.tolist() == [0, -1, -1, -1] and "“7” is not from 0" in samples.notes[0]


def test_all_array_layouts_give_the_same_image(tmp_path):
    pixels = np.arange(12, dtype=np.uint8).reshape(1, 3, 2, 2)
    floats = pixels / 255 - 3e-8, np.asfortranarray(pixels / 255), (pixels / 255).astype(">f2")
    for layout in (pixels, pixels.transpose(0, 2, 3, 1), pixels.astype(int), *floats):
        assert torch.equal(
            create_npz_samples(tmp_path, [0], layout).read_image(0), torch.tensor(pixels) / 255
        )


def test_float_array_is_read_in_less_memory_than_its_size(tmp_path):
    np.savez(tmp_path / "data.npz", x_test=(images := np.ones((100, 3, 200, 200), np.float32)))
    tracemalloc.start()
    try:
        samples = read_samples(tmp_path / "data.npz", InputFormat((3, 200, 200)), CLASSES)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 0.7 * images.nbytes and (samples.read_image(99) == 1).all()


@pytest.mark.parametrize(
    "contents", [b"\0\0\x08\x03", gzip.compress(b""), pickle.dumps({}), b"label,pixel0\n"]
)
def test_other_data_formats_get_the_list_of_supported_ones(tmp_path, contents):
    (tmp_path / "test_batch").write_bytes(contents)
    for source in (tmp_path / "test_batch", tmp_path):
        with pytest.raises(InputError, match=r"directory of image files.*\.npz.*dataset\.targets"):
            read_samples(source, INPUT_FORMAT, CLASSES)


@pytest.mark.parametrize(
    ("labels", "images", "message"),
    [
        ([], None, "no images"),
        (np.array(["cat"], object), None, "Python objects"),
        ([0, 1], np.zeros((1, 2, 2, 3)), "for each of 1 images"),
        ([0], np.full((1, 2, 2, 3), -1.5), "normalisation"),
        ([0], np.zeros((1, 12)), "takes images of"),
    ],
)
def test_invalid_array_error_names_the_cause(tmp_path, labels, images, message):
    with pytest.raises(InputError, match=message):
        create_npz_samples(tmp_path, labels, images)
