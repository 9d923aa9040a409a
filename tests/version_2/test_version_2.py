"""Files that version 2 (f4cd1b4, solver 4) wrote still open without loss.

Its commands wrote the CSV files and the PNG, and printed the expected output. `models/` follows its
docs, and the CSV records a digest of `custom_model.py`. Never regenerate them with later code.
"""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

from cw_core import load_model, read_image
from cw_core.cli import main
from cw_core.engine.mask_text import decode_mask

FIXTURE_DIRECTORY = Path(__file__).parent
MASK_TEXT = "28x28-Y2BABsz__zOQA_DpAwA"  # from a link: rows 4 to 19, columns 6 to 23
NOTICE_PARTS = "stored results of an earlier solver, version 4", "choose another --out"
EVALUATE_OUTPUT = """\
| best | 3 | 100% (43.9% to 100%) | 1.38 ± 0.832 |
| average | 3 | 100% (43.9% to 100%) | 2.11 ± 1.9 |
| worst | 3 | 100% (43.9% to 100%) | 2.32 ± 1.42 |

Of 3 images: 0 unlabelled, 0 unreadable, 0 already misclassified.
"""
ROBUSTNESS_COMMAND = "robustness --eps 0.02 0.1 --out robustness.csv"
CUSTOM_ROW = "| custom | 4 | 100% (51% to 100%) | 100% (51% to 100%) | 0% (0% to 49%) |\n"
MNIST_ROW = "| mnist | 4 | 100% (51% to 100%) | 100% (51% to 100%) | 100% (51% to 100%) |\n"
NOISE_ROW = (
    "| custom behind noise:0.2 | 4 "
    "| 99.5% (30.1% to 100%) | 93% (30.1% to 100%) | 39% (4.6% to 85%) |\n"
)


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    """Work in a copy of the fixtures, and check afterwards that no results file was modified."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy"))
    yield
    for path in FIXTURE_DIRECTORY.glob("*.csv"):
        assert (tmp_path / "copy" / path.name).read_bytes() == path.read_bytes()


def run_with_notice(command, capsys):
    """Run `command`, check that it prints the notice, and return its exit code and all output."""
    exit_code = main(command.split())
    captured = capsys.readouterr()
    assert all(part in (captured.err if exit_code else captured.out) for part in NOTICE_PARTS)
    return exit_code, captured.out + captured.err


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_message"),
    [
        ("", 0, "(mnist, cw-l2, κ = 0.0)"),
        ("--images 3", 0, "cannot be extended"),
        ("--images 4", 2, "holds 3 complete images, not 4"),
        ("--attack deepfool", 2, "its attack is cw-l2"),
        ("--defence bits:3", 2, "its defence is none"),
    ],
)
def test_evaluate_prints_the_stored_table(capsys, arguments, expected_exit_code, expected_message):
    exit_code, output = run_with_notice(f"evaluate --out evaluate.csv {arguments}", capsys)
    assert exit_code == expected_exit_code
    assert EVALUATE_OUTPUT in output and expected_message in output


def test_evaluate_excludes_an_interrupted_image(capsys):
    contents = Path("evaluate.csv").read_bytes()[:-100]
    Path("truncated.csv").write_bytes(contents)
    exit_code, output = run_with_notice("evaluate --out truncated.csv", capsys)
    assert exit_code == 0 and "| worst | 2 |" in output and "were interrupted" in output
    assert Path("truncated.csv").read_bytes() == contents


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_texts"),
    [
        ("--model models/custom.json --model mnist", 0, [CUSTOM_ROW + MNIST_ROW]),
        ("--model models/custom.json --defence noise:0.2", 0, [NOISE_ROW, "answer is random"]),
        ("--images 4", 0, [MNIST_ROW]),
        ("--images 2", 0, ["| mnist | 2 |", "on 8-bit pixels"]),
        ("--quantize", 0, [MNIST_ROW, "on 8-bit pixels"]),
        ("--reject-class 9", 2, [MNIST_ROW, "its reject_class is none, not 9"]),
        ("--images 5", 2, [MNIST_ROW, "holds 4 complete images, not 5"]),
        ("--model mnist --model mnist-robust", 2, [MNIST_ROW, "no rows for mnist-robust"]),
    ],
)
def test_robustness_prints_and_plots_the_stored_results(
    capsys, arguments, expected_exit_code, expected_texts
):
    exit_code, output = run_with_notice(f"{ROBUSTNESS_COMMAND} {arguments}", capsys)
    assert exit_code == expected_exit_code and all(text in output for text in expected_texts)
    assert " images)" in "".join(ElementTree.parse("robustness.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--norm l2", "its norm is linf, not l2"),
        (
            "--model mnist-robust",
            "(models/custom.json, mnist, models/custom.json behind noise:0.2)",
        ),
    ],
)
def test_robustness_describes_a_file_without_matching_rows(capsys, arguments, expected_message):
    exit_code, output = run_with_notice(f"{ROBUSTNESS_COMMAND} {arguments}", capsys)
    assert exit_code == 2 and expected_message in output
    assert not Path("robustness.svg").exists()


def test_robustness_shows_stored_results_of_a_model_that_has_changed(capsys):
    card_path = Path("models/custom.json")
    card_path.write_text(card_path.read_text().replace("0.1307", "0.2"))
    exit_code, output = run_with_notice(f"{ROBUSTNESS_COMMAND} --model models/custom.json", capsys)
    assert exit_code == 2 and CUSTOM_ROW in output and "another mean" in output


def test_robustness_keeps_the_stored_broken_column(capsys):
    contents = Path("robustness.csv").read_text(encoding="utf-8")
    Path("broken.csv").write_text(contents.replace("0.09411767,0", "0.09411767,1"), "utf-8")
    command = "robustness --eps 0.02 --out broken.csv --model models/custom.json"
    _, output = run_with_notice(command, capsys)
    assert "| 75% (30.1% to 100%) |" in output and "broken on 1 image." in output


def test_reproduce_does_not_mix_solvers_in_a_table(capsys):
    shutil.copy("evaluate.csv", "mnist.cw-l2.csv")
    exit_code, _ = run_with_notice("reproduce mnist --images 3 --out .", capsys)
    assert exit_code == 2 and not Path("mnist.md").exists()


def test_adversarial_png_is_read_exactly_and_keeps_its_margin(mnist, digits):
    image = read_image("seven-as-3.png", "mnist")
    stored = torch.tensor(np.asarray(Image.open("seven-as-3.png")))[None, None] / 255
    assert torch.equal(image, stored)
    top_logits, top_classes = mnist(image)[0].topk(2)
    assert top_classes[0] == 3
    assert (top_logits[0] - top_logits[1]).item() == pytest.approx(2.00594, abs=1e-3)
    assert (image - digits[:1]).norm().item() == pytest.approx(1.97691, abs=1e-4)


def test_mask_text_decodes_to_the_same_pixels():
    expected = torch.zeros(28, 28, dtype=torch.bool)
    expected[4:20, 6:24] = True
    assert torch.equal(decode_mask(MASK_TEXT, (28, 28)), expected)


def test_card_gives_the_same_logits(digits):
    logits = load_model("models/custom.json")(digits[:1])[0, :3].tolist()
    assert logits == pytest.approx([1.2829, -6.0284, 0.8529], abs=1e-3)
