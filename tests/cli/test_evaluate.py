import csv
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from cw_core.attacks.api import SOLVER_VERSION
from cw_core.evaluation.results_file import open_results_file
from tests.cli.conftest import read_rows, run_cli, write_png

RESULTS_PATH = Path("r.csv")
DEEPFOOL_COMMAND = "evaluate --attack deepfool --out r.csv"
MODEL_SOURCE = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, scale):
        super().__init__(784, 12)
        self.scale = scale

    def forward(self, x):
        return self.scale * super().forward(x.flatten(1))
"""


@pytest.fixture
def write_card(digits):
    """Create a 12-class model whose logit n is the similarity to test digit n.

    Return a function that rewrites its card with some fields overridden.
    """
    Path("net.py").write_text(MODEL_SOURCE)
    weight = torch.nn.functional.normalize(digits[:12].flatten(1))
    save_file({"weight": weight, "bias": torch.zeros(12)}, "net.safetensors")
    write_png(digits[11], "data/11/correct.png")
    write_png(digits[3], "data/10/misclassified.png")

    def write_fields(**overrides):
        card = {"architecture": "net.Net", "arguments": {"scale": 1}, "input_size": [1, 28, 28]}
        card |= {"weights": "net.safetensors", "samples": "data"}
        Path("net.json").write_text(json.dumps(card | overrides))

    write_fields()
    return write_fields


def set_solver_version(version, row_count=-1):
    """Rewrite the solver column of the first `row_count` rows, or by default of all."""
    old, new = (f",{number},h".encode() for number in (SOLVER_VERSION, version))
    header, *lines = RESULTS_PATH.read_bytes().splitlines(keepends=True)
    for index in range(len(lines) if row_count < 0 else row_count):
        lines[index] = new.join(lines[index].rsplit(old, 1))
    RESULTS_PATH.write_bytes(b"".join([header, *lines]))


def test_resume_neither_loses_nor_repeats_a_row(capsys):
    assert run_cli("evaluate --images 2 --out r.csv") == 0
    initial_rows, summary = read_rows(RESULTS_PATH), capsys.readouterr().out
    worst = [max(float(row["distance"]) for row in initial_rows if row["image"] == i) for i in "01"]
    assert f"| worst | 2 | 100% (34.2% to 100%) | {sum(worst) / 2:.3g} ±" in summary

    # Add a spreadsheet's byte order mark, and truncate within a row.
    RESULTS_PATH.write_bytes(b"\xef\xbb\xbf" + RESULTS_PATH.read_bytes()[:-200])
    assert run_cli("evaluate --images 3 --out r.csv") == 0
    resumed_rows = read_rows(RESULTS_PATH)
    assert resumed_rows[:15] == initial_rows[:15]
    expected = [(str(i), str(t)) for i, y in enumerate((7, 2, 1)) for t in range(10) if t != y]
    assert [(row["image"], row["target"]) for row in resumed_rows] == expected


def test_file_truncated_anywhere_in_its_last_row_resumes_to_the_same_rows():
    run_cli(f"{DEEPFOOL_COMMAND} --images 1")
    row_offset = RESULTS_PATH.stat().st_size
    run_cli(f"{DEEPFOOL_COMMAND} --images 2")
    contents = RESULTS_PATH.read_bytes()
    expected = [row["distance"] for row in csv.DictReader(contents.decode().splitlines())]
    for size in (*(row_offset + shift for shift in (-1, 2, 9, 60)), len(contents) - 4):
        RESULTS_PATH.write_bytes(contents[:size])
        assert run_cli(f"{DEEPFOOL_COMMAND} --images 2") == 0
        assert [row["distance"] for row in read_rows(RESULTS_PATH)] == expected


def test_label_is_the_source_class_with_more_than_ten_classes(write_card, capsys):
    assert run_cli("evaluate --model net.json --attack fgs --out r.csv") == 0
    best_rows = {row["file"]: row for row in read_rows(RESULTS_PATH) if row["cases"] == "best"}
    misclassified = best_rows["10/misclassified.png"]
    assert (misclassified["source"], misclassified["distance"]) == ("10", "0.0")
    assert float(best_rows["11/correct.png"]["distance"]) > 0
    assert "0 unlabelled, 0 unreadable, 1 already misclassified" in capsys.readouterr().out


@pytest.mark.parametrize("reject_class", [0, 11])
def test_reject_class_is_neither_a_source_nor_a_target(write_card, digits, reject_class):
    write_png(digits[0], "data/unlabelled.png")
    command = f"evaluate --model net.json --attack fgs --reject-class {reject_class} --out r.csv"
    assert run_cli(command) == 0
    rows = read_rows(RESULTS_PATH)
    assert len(rows) == (6 if reject_class == 11 else 9)
    assert {row["reject_class"] for row in rows} == {str(reject_class)}
    assert str(reject_class) not in {row[name] for row in rows for name in ("source", "target")}


@pytest.mark.slow
def test_square_attack_uses_a_labels_file_and_resumes(write_card, digits):
    write_png(digits[4], "flat/a.png")
    Path("labels.csv").write_text("file,label\na.png,4\n")
    command = (
        "evaluate --model net.json --attack square --data flat --labels labels.csv --out r.csv"
    )
    assert run_cli(command) == 0 and run_cli(command) == 0
    assert [(row["label"], row["success"]) for row in read_rows(RESULTS_PATH)] == [("4", "1")] * 3


# By expected message: extra arguments, or a function of `write_card` that changes a file.
SETTING_CHANGES = {
    "its kappa is 0.0, not 1.0": "--kappa 1",
    "its defence is none, not bits:3": "--defence bits",
    "its reject_class is none, not 0": "--reject-class 0",
    "its attack is deepfool, not fgs": "--attack fgs",
    "its model is net.json, not mnist": "--model mnist",
    "other arguments": lambda write_card: write_card(arguments={"scale": 2}),
    "another mean": lambda write_card: write_card(mean=0.1),
    "other code": lambda _: Path("net.py").write_text(
        MODEL_SOURCE.replace("scale *", "scale * 2 *")
    ),
    "another version": lambda _: set_solver_version(SOLVER_VERSION + 1),
    "another version of the attacks": lambda _: set_solver_version(SOLVER_VERSION - 1, row_count=1),
    "another image": lambda _: Path("seven.png").replace("data/11/correct.png"),
    "its label is 10, not 0": lambda _: Path("data/10").rename("data/0"),
}


@pytest.mark.parametrize("expected_message", SETTING_CHANGES)
def test_runs_with_different_settings_are_never_mixed(write_card, capsys, expected_message):
    command, change = f"{DEEPFOOL_COMMAND} --model net.json", SETTING_CHANGES[expected_message]
    assert run_cli(command) == 0
    capsys.readouterr()
    if callable(change):
        change(write_card)
    original_contents = RESULTS_PATH.read_bytes()
    assert run_cli(command if callable(change) else f"{command} {change}") == 2
    captured = capsys.readouterr()
    assert expected_message in captured.err and not captured.out
    assert RESULTS_PATH.read_bytes() == original_contents


def test_directory_is_sampled_across_classes_and_a_corrupt_file_is_reported(digits, capsys):
    for index, label in ((2, 1), (5, 1), (14, 1), (0, 7), (17, 7), (26, 7)):
        write_png(digits[index], f"data/{label}/{index}.png")
    run_cli(f"{DEEPFOOL_COMMAND} --data data --images 2")
    initial_rows = read_rows(RESULTS_PATH)
    assert {row["label"] for row in initial_rows} == {"1", "7"}
    run_cli(f"{DEEPFOOL_COMMAND} --data data --images 4")
    assert read_rows(RESULTS_PATH)[:2] == initial_rows and len(read_rows(RESULTS_PATH)) == 4

    Path("data/7/corrupt.png").write_bytes(b"half")
    write_png(digits[1], "data/others/a.png")
    assert run_cli(f"{DEEPFOOL_COMMAND} --data data") == 0
    stdout = capsys.readouterr().out
    assert "Of 8 images: 1 unlabelled, 1 unreadable, 0 already" in stdout
    assert "7/corrupt.png is not a PNG" in stdout and "“others” is not one of" in stdout


def test_earlier_solver_summary_follows_the_sampling_order_of_a_directory(digits, capsys):
    for index, label in ((2, 1), (5, 1), (14, 1), (0, 7), (17, 7), (26, 7)):
        write_png(digits[index], f"data/{label}/{index}.png")
    Path("data/7/corrupt.png").write_bytes(b"half")
    commands = [f"{DEEPFOOL_COMMAND} --data data --images {count}" for count in (7, 2)]
    summaries = []
    for command in commands:
        run_cli(command)
        summaries.append(capsys.readouterr().out)
    set_solver_version(SOLVER_VERSION - 1)
    for command, summary in zip(commands, summaries, strict=True):
        assert run_cli(command) == 0
        assert capsys.readouterr().out.startswith(f"{summary}r.csv holds stored results")


def test_concurrent_run_on_the_same_file_is_rejected(capsys):
    Path("link.csv").symlink_to(RESULTS_PATH)
    with open_results_file(RESULTS_PATH, ()):
        assert run_cli("evaluate --images 1 --out link.csv") == 2
    assert "Another run" in capsys.readouterr().err


def test_file_resumes_after_a_spreadsheet_sorted_it_and_saved_it_with_semicolons(capsys):
    run_cli(f"{DEEPFOOL_COMMAND} --images 3")
    summary, rows = capsys.readouterr().out, read_rows(RESULTS_PATH)
    lines = [[*rows[0], "my note"], *([*row.values(), ""] for row in reversed(rows))]
    text = "\n".join(";".join(line) for line in lines).replace("0.0;", "0;").replace(".", ",")
    RESULTS_PATH.write_text(text, encoding="utf-8-sig")
    assert run_cli(f"{DEEPFOOL_COMMAND} --images 3") == 0 and capsys.readouterr().out == summary
    assert run_cli(f"{DEEPFOOL_COMMAND} --images 4") == 0
    extended_rows = read_rows(RESULTS_PATH, ";")
    assert [row["image"] for row in extended_rows] == list("2103")
    assert "," in extended_rows[3]["distance"]


@pytest.mark.parametrize(("first_name", "second_name"), [("fgs", "fgsm"), ("fgsm", "fgs")])
def test_either_name_of_an_attack_resumes_its_file(first_name, second_name):
    assert run_cli(f"evaluate --out r.csv --images 1 --attack {first_name}") == 0
    assert run_cli(f"evaluate --out r.csv --images 2 --attack {second_name}") == 0
    assert [row["attack"] for row in read_rows("r.csv")] == [first_name] * 18
    assert run_cli("evaluate --out r.csv --images 2 --attack bim") == 2
