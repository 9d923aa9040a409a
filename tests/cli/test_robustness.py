import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.cli.conftest import read_rows, run_cli, write_defence_module
from tests.display.svg import read_svg_texts

MODEL_SOURCE = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, gain):
        super().__init__(4, 2, bias=False)
        self.gain = gain

    def forward(self, x):
        return super().forward(self.gain * (x.flatten(1) - 0.5))
"""
GREY_LEVELS = (100, 140, 160, 200)  # all labelled 1, which the model predicts above 127.5
CURVE_COMMAND = "robustness --model grey.json --out r.csv"
COMMAND = f"{CURVE_COMMAND} --eps 12/255 13/255 0.2"


@pytest.fixture(autouse=True)
def _brightness_classifier():
    Path("net.py").write_text(MODEL_SOURCE)
    save_file({"weight": torch.tensor([[0.0] * 4, [1.0] * 4])}, "net.safetensors")
    np.savez("greys.npz", x_test=np.uint8(GREY_LEVELS).repeat(4).reshape(4, 2, 2), y_test=[1] * 4)
    card = {"architecture": "net.Net", "weights": "net.safetensors", "input_size": [1, 2, 2]}
    for name, gain in (("grey", 1), ("steep", 5)):
        fields = card | {"samples": "greys.npz", "arguments": {"gain": gain}}
        Path(f"{name}.json").write_text(json.dumps(fields))


def test_table_rows_and_plot_match_the_known_distances(capsys):
    assert run_cli(f"{COMMAND} --model steep.json --quantize") == 0
    rows = read_rows("r.csv")
    assert [round(255 * float(row["distance"])) for row in rows] == [0, 13, 33, 73] * 2
    stdout = capsys.readouterr().out
    cells = "75% (30.1% to 95.4%) | 75% (30.1% to 95.4%) | 50% (15% to 85%) | 25% (4.6% to 69.9%)"
    assert f"| grey | 4 | {cells} |" in stdout and f"| steep | 4 | {cells} |" in stdout
    assert "1 already misclassified" in stdout and "on 8-bit pixels" in stdout
    assert {"steep (4 images)", "40/255"} <= read_svg_texts("r.svg")


def test_default_threat_model_is_real_valued_and_never_mixed_with_8_bit(capsys):
    assert run_cli(CURVE_COMMAND) == 0 and "on real-valued pixels" in capsys.readouterr().out
    distances = [255 * float(row["distance"]) for row in read_rows("r.csv")]
    assert distances == pytest.approx([0, 12.5, 32.5, 72.5], abs=0.2)
    assert run_cli(f"{COMMAND} --model steep.json --quantize") == 2
    assert "the other threat model" in capsys.readouterr().err
    assert [row["quantize"] for row in read_rows("r.csv")] == ["0"] * 4


def test_changed_defence_code_is_detected(capsys):
    write_defence_module()
    command = f"{COMMAND} --defence my_defence.posterise --images 2"
    assert run_cli(command) == 0 and run_cli(command) == 0
    assert "| grey behind my_defence.posterise | 2 |" in capsys.readouterr().out
    write_defence_module(level_count=8)
    assert run_cli(command) == 2 and "other code or weights" in capsys.readouterr().err


def test_file_names_that_are_not_utf_8_are_escaped_and_resume(capsys):
    Path("grey.json").rename("gr\udce9y.json")
    command = "robustness --model gr\udce9y.json --out r\udce9.csv --images"
    assert run_cli(f"{command} 1") == 0 and run_cli(f"{command} 2") == 0
    assert [row["model"] for row in read_rows("r\udce9.csv")] == ["gr\\udce9y.json"] * 2
    assert "| gr\\udce9y | 2 |" in capsys.readouterr().out


@pytest.mark.slow
def test_resume_attacks_no_image_twice(monkeypatch, capsys):
    run_cli(f"{COMMAND} --images 2")
    initial_contents = Path("r.csv").read_bytes()
    run_cli(COMMAND)
    assert Path("r.csv").read_bytes().startswith(initial_contents)
    assert len(read_rows("r.csv")) == 4
    monkeypatch.setattr("cw_core.evaluation.robustness_runner.robustness", None)
    assert run_cli(f"{COMMAND} --eps 0.5 --plot r.pdf") == 0
    assert Path("r.pdf").read_bytes().startswith(b"%PDF") and not Path("r.2.svg").exists()

    original_contents = Path("r.csv").read_bytes()
    assert run_cli(f"{COMMAND} --norm l2") == 2 and "its norm is linf" in capsys.readouterr().err
    assert run_cli("evaluate --out r.csv") == 2
    assert Path("r.csv").read_bytes() == original_contents


def test_another_epsilon_attacks_only_the_images_that_it_leaves_undecided(capsys):
    def list_new_rows(options):
        old_count = len(read_rows("r.csv")) if Path("r.csv").exists() else 0
        assert run_cli(f"{CURVE_COMMAND} {options}") == 0
        return [(row["image"], row["decided_eps"]) for row in read_rows("r.csv")[old_count:]]

    # The distances are 0, 0.049, 0.127 and 0.284.
    assert list_new_rows("--eps 0.1") == [("0", ""), ("1", "0.0"), ("2", "0.1"), ("3", "0.1")]
    assert list_new_rows("--eps 0.2") == [("3", "0.2")]
    assert "| grey | 4 | 75% (30.1% to 95.4%) | 25% (4.6% to 69.9%) |" in capsys.readouterr().out
    assert list_new_rows("--eps 0.08 0.2") == []
    assert list_new_rows("") == [("1", ""), ("2", ""), ("3", "")]
    assert list_new_rows("--eps 0.01") == []


@pytest.mark.parametrize("suffix", ["svg", "pdf"])
def test_plot_replaces_only_its_own_unedited_output(suffix):
    command, path = f"{COMMAND} --images 1 --plot r.{suffix}", Path(f"r.{suffix}")
    run_cli(command)
    annotated_contents = path.read_bytes() + b"<!-- my annotation -->"
    run_cli(f"{command} --eps 0.4")
    assert list(Path().glob(f"*.{suffix}")) == [path]
    for number, contents in enumerate([annotated_contents, b"C&W Explorer"], 2):
        path.write_bytes(contents)
        run_cli(command)
        assert Path(f"r.{number}.{suffix}").read_bytes() == contents


@pytest.mark.slow
def test_broken_attack_is_reported_and_not_counted_as_robust(capsys):
    constant_model_source = MODEL_SOURCE.replace("(x.flatten(1) - 0.5)", "(x.flatten(1) + 1)")
    Path("net.py").write_text(constant_model_source)
    assert run_cli(COMMAND) == 0
    stdout = capsys.readouterr().out
    assert "| 100% (51% to 100%) | 0% (0% to 100%) |" in stdout and "broken on 4 images" in stdout
    assert {(row["distance"], row["broken"]) for row in read_rows("r.csv")} == {("inf", "1")}
    assert "attack broken on 4" in Path("r.svg").read_text(encoding="utf-8")
    assert "4 failed the unbounded-attack check" in stdout


@pytest.mark.slow
def test_failed_check_casts_doubt_on_the_whole_run_however_it_was_resumed(monkeypatch, capsys):
    def fail_on_the_brightest_image(task, adversarial, is_selected):
        return task.problem.x[:, :1] < 0.7

    monkeypatch.setattr(
        "cw_core.evaluation.self_checks.check_gradients", fail_on_the_brightest_image
    )
    run_cli(COMMAND)
    expected = capsys.readouterr().out
    assert "broken on 3 images" in expected and "1 failed the gradient check" in expected
    Path("r.csv").unlink()
    run_cli(f"{COMMAND} --images 3")
    assert "broken" not in capsys.readouterr().out
    run_cli(COMMAND)
    assert capsys.readouterr().out == expected
    checks = [(row["broken"], row["failed_check"]) for row in read_rows("r.csv")]
    assert checks == [("0", "")] * 3 + [("1", "gradient")]


def test_rejected_image_is_no_success():
    # Class 2 is predicted from 0.4 to 0.6, between classes 0 and 1.
    source = MODEL_SOURCE.replace("4, 2, bias=False", "4, 3")
    Path("net.py").write_text(source)
    weight = torch.tensor([[-1.0] * 4, [1.0] * 4, [0.0] * 4])
    save_file({"weight": weight, "bias": torch.tensor([0, 0, 0.4])}, "net.safetensors")
    assert run_cli(f"{COMMAND} --reject-class 2 --quantize") == 0
    row = read_rows("r.csv")[3]
    assert (round(255 * float(row["distance"])), row["reject_class"]) == (200 - 101, "2")
    assert run_cli(f"{COMMAND} --quantize") == 2


@pytest.mark.slow
def test_stochastic_defence_is_appended_with_its_draws(capsys):
    run_cli(f"{COMMAND} --images 1")
    assert run_cli(f"{COMMAND} --images 1 --defence noise:0.1") == 0
    assert "(EOT)" in capsys.readouterr().out
    assert [len(row["draws"].split()) > 1 for row in read_rows("r.csv")] == [False, True]


def test_default_epsilons_are_the_usual_ones_for_the_input_size(capsys):
    assert run_cli("robustness --model grey.json --norm l2 --images 1") == 0
    assert "| clean | L2 ≤ 1 | L2 ≤ 2 | L2 ≤ 3 |" in capsys.readouterr().out


def test_axis_has_decimals_if_epsilon_was_typed_as_one():
    assert run_cli("robustness --model grey.json --eps 0.2 --images 2 --out r.csv") == 0
    assert not any("/" in text for text in read_svg_texts("r.svg"))


def test_models_with_one_name_are_told_apart_by_path(capsys):
    shutil.copytree(".", "other")
    assert run_cli(f"{COMMAND} --model other/grey.json --images 1") == 0
    stdout = capsys.readouterr().out
    assert "| grey.json | 1 |" in stdout and "| other/grey.json | 1 |" in stdout


def test_latex_table_and_examples_keep_names_as_text():
    Path("grey.json").rename("[a]_$5%&{x}^~.json")
    options = "--eps 13/255 --quantize --latex t.tex --examples e.svg"
    assert run_cli(f"robustness --model [a]_$5%&{{x}}^~.json {options}") == 0
    assert Path("t.tex").read_text().splitlines()[3:7] == [
        r"model & images & clean & L$_\infty$ $\leq$ 13/255 \\",
        r"\midrule",
        r"{[}a]\_\$5\%\&\{x\}\textasciicircum{}\textasciitilde{} & 4 & 75\% & 50\% \\",
        r" &  & (30.1\%--95.4\%) & (15\%--85\%) \\",
    ]
    texts = read_svg_texts("e.svg")
    headings = {text for text in texts if ", image " in text}
    assert headings == {f"[a]_$5%&{{x}}^~, image {index}" for index in (1, 2, 3)}  # 0 is wrong
    distances = {text.split()[2] for text in texts if text.startswith("L∞ = ")}
    assert distances == {"13/255", "33/255", "73/255"}


def test_no_example_is_saved_if_every_image_is_misclassified(capsys):
    assert run_cli(f"{COMMAND} --images 1 --examples e.png") == 0
    assert "no example to save" in capsys.readouterr().out and not Path("e.png").exists()
