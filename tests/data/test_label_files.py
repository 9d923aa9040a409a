"""Labels for a flat directory, from a CSV file."""

import pytest
import torch
from PIL import Image

from cw_core import InputError, load_samples
from cw_core.data.images import convert_to_pixels
from cw_core.data.input_format import InputFormat
from cw_core.data.samples import read_samples
from cw_core.models.accuracy import measure_accuracy
from cw_core.models.inputs import open_samples
from cw_core.models.registry import load_card

CLASSES = ("cat", "dog", "école", "ship")


@pytest.fixture
def read(tmp_path):
    def read_labels(text, encoding="utf-8", names=("001.png", "002.JPEG"), classes=CLASSES):
        for name in names:
            (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "images" / name).touch()
        (labels_file := tmp_path / "labels.csv").write_text(text, encoding, newline="")
        return read_samples(tmp_path / "images", InputFormat((3, 2, 2)), classes, labels_file)

    return read_labels


@pytest.mark.parametrize(
    "text",
    [
        "001.png,2\n002.JPEG,1",
        "002,1\r\n001,2\r\n",
        "1;2\n2;1\n",
        "001.png 2\n002.JPEG 1\n",
        "001.png,2.0e+00\n002.JPEG,1.00\n",
        "2\t001.png\n1\t002.jpeg\n",
        "name,answer\nimages\\001.png,École\n./002.JPEG,dogs\n",
        'sep=;\nMy labels;\n;\n"File"; "Label"\n"001"; "2,0"\n\n"002"; "1,0"\n',
        ",id,label\n1,2,1\n2,1,2\n",
        'ImageId,URL,TrueLabel,TargetClass,Title\n001,http://a/b,2,3,"A, b\nc"\n002,,1,0,\n',
        "filename,target,label\n001.png,0,2\n002.JPEG,0,1\n",
    ],
)
def test_all_layouts_give_the_same_labels(read, text):
    samples = read(text)
    assert samples.labels.tolist() == [2, 1] and not samples.notes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_spreadsheet_encodings_are_read(read, encoding):
    assert read("001.png,école\n002.JPEG,dog", encoding).labels.tolist() == [2, 1]


def test_imagenet_solution_file_gives_synsets(read):
    text = "ImageId,PredictionString\n001,n01443537 8 1 49 27 \n002,n01440764 1 2 3 4 n01440764 5"
    assert read(text, classes=load_card("imagenet-resnet18").classes).labels.tolist() == [1, 0]


def test_paths_distinguish_files_with_the_same_name(read):
    samples = read("b/1.png,0\na/1.png,3\ntrain/a/1.png,3", names=("a/1.png", "b/1.png", "c/1.png"))
    assert samples.labels.tolist() == [3, 0, -1]


def test_negative_label_leaves_an_image_unlabelled(read):
    assert read("001.png,-1\n002.JPEG,1").labels.tolist() == [-1, 1]


def test_notes_count_missing_rows_and_missing_images(read):
    samples = read("001.png,2\n009.png,1\n")
    assert samples.labels.tolist() == [2, -1]
    assert "009.png" in samples.notes[0] and "not in labels.csv (1)" in samples.notes[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "labels none of the images"),
        ("2\n1\n", "labels none of the images"),
        ("001.png,2,3\n002.JPEG,1,0", 'names one of them "label"'),
        ("001.png,2.5", "line 1: the label '2.5' is not an integer"),
        ("001.png;1.000", "thousands separator"),
        ("001.png,2\n001.png,3", "two labels: '2' on line 1, and '3' on line 2"),
    ],
)
def test_ambiguous_or_unrelated_file_is_rejected(read, text, message):
    with pytest.raises(InputError, match=f"labels.csv.*{message}"):
        read(text)


@pytest.mark.parametrize("offset", [0, 1])
def test_summary_says_when_labels_are_counted_from_1(tmp_path, mnist, offset):
    images, labels = (tensor[:20] for tensor in load_samples("mnist"))
    for index, image in enumerate(images):
        Image.fromarray(convert_to_pixels(image)).save(tmp_path / f"{index}.png")
    rows = (f"{index},{label + offset}" for index, label in enumerate(labels.tolist()))
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    samples = open_samples(card := load_card("mnist"), tmp_path, tmp_path / "labels.csv")
    state = torch.get_rng_state()
    summary = measure_accuracy(card, mnist, samples).summary
    assert ("counted from 1" in summary) == bool(offset) and "mean and std" not in summary
    assert torch.equal(torch.get_rng_state(), state)
