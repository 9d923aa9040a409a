import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

from cw_core import attack, defend, load_samples, read_image
from cw_core.data.images import convert_to_pixels
from cw_core.engine.mask_text import encode_mask
from cw_core.locations import APP_ROOT
from cw_core.report.export import format_csv
from tests.cli.conftest import read_rows, run_cli, write_defence_module, write_png


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cw_core", "--help"]
    process = subprocess.run(command, cwd=APP_ROOT, capture_output=True, text=True, check=True)
    assert "evaluate" in process.stdout and "torch" not in process.stderr


def test_attack_accepts_a_class_name_and_saves_an_adversarial_image(load_cached_model, capsys):
    write_png(load_samples("cifar10")[0][0], "cat.png")
    command = "attack cat.png --model cifar10 --target Truck --kappa 2 --out adv.png --json"
    assert run_cli(command) == 0
    report = json.loads(capsys.readouterr().out)
    adversarial = read_image("adv.png", "cifar10")
    assert (report["before"], report["after"]) == ("cat", "truck") and report["margin"] > 2
    assert load_cached_model("cifar10")(adversarial).argmax() == 9
    assert report["distance"] == pytest.approx(
        float((adversarial - read_image("cat.png", "cifar10")).norm())
    )


def test_attack_on_a_sample_saves_the_figure_of_the_api(tmp_path, mnist, digits):
    assert run_cli("attack --sample 4 --target 9 --figure command.svg") == 0
    attack(mnist, digits[4:5], 9).save_figure("api.svg")
    assert (tmp_path / "command.svg").read_bytes() == (tmp_path / "api.svg").read_bytes()


def test_failed_attack_exits_with_1_and_saves_nothing(tmp_path, capsys):
    assert run_cli("attack seven.png --target 3 --c 0.001 --out adv.png --json") == 1
    assert json.loads(capsys.readouterr().out)["distance"] is None
    assert not (tmp_path / "adv.png").exists()


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("attack absent.png", "absent.png"),
        ("attack seven.png --model nope", "no model"),
        ("attack seven.png --model cifar10 --target truk", "'truck'"),
        ("attack seven.png --kappa nan", "kappa"),
        ("attack seven.png --out adv.jpg", "lossy"),
        ("attack seven.png --out ./seven.png", "would replace an input image"),
        ("attack seven.png --out absent/adv.png", "absent"),
        ("evaluate --out seven.png", "not an evaluation"),
        ("evaluate --out r.csv --images 5000", "1 to 1000"),
        ("evaluate --out r.csv --attack nope", "cw-l2"),
        ("evaluate --out r.csv --data seven.png", "npz"),
        ("attack seven.png --model net.pt", "net.json"),
        ("evaluate --out r.csv --data absent", "no directory or file"),
        ("attack seven.png --defence jpg:50", "jpeg:50"),
        ("attack seven.png --mask 32x32-AAAA", "32×32"),
        ("attack seven.png --mask absent.png", "absent.png"),
        pytest.param(f"attack seven.png --target {'9' * 5000}", "from 0 to 9", id="long target"),
        ("attack seven.png --reject-class none", "--reject-class must be a class name"),
        ("attack seven.png --target 3 --reject-class 3", "must differ"),
        ("attack seven.png --defence absent.function", "working directory"),
        ("attack caf\udce9.png", "caf\\udce9.png"),
        ("evaluate --out r.csv --labels seven.png", "needs a directory"),
        ("robustness --out .", "is a directory"),
        ("robustness --plot absent/r.svg", "absent"),
        ("reproduce --out seven.png", "Cannot write seven.png"),
        ("robustness --eps 8", "8/255"),
        ("robustness --plot r.jpg", "--plot must end in .png, .svg or .pdf"),
        ("robustness --examples robustness-linf.svg", "--examples must differ from --plot"),
        ("robustness --latex seven.png", "--latex must end in .tex"),
        ("attack --sample 1000", "from 0 to 999"),
        ("attack --sample -1", "from 0 to 999"),
        ("attack --sample 0 --reading exact", "applies to a file"),
        ("attack seven.png --figure seven.png", "would replace an input image"),
        ("attack seven.png --figure f.jpg", "--figure must end in"),
        ("attack seven.png --figure a.png --out ./a.png", "must differ from --out"),
        ("robustness --out seven.png", "not an evaluation"),
        ("robustness --data .", "needs labels"),
        ("reproduce table-99", "no table"),
        ("train nope", "no recipe"),
    ],
)
def test_bad_input_is_reported_and_changes_no_file(tmp_path, capsys, command, expected_message):
    original_contents = (tmp_path / "seven.png").read_bytes()
    assert run_cli(command) == 2
    assert expected_message in capsys.readouterr().err
    assert (tmp_path / "seven.png").read_bytes() == original_contents
    assert [path.name for path in tmp_path.iterdir()] == ["seven.png"]


@pytest.mark.parametrize(
    "command",
    [
        *(f"robustness --eps {text}" for text in ("1e999999999", "1/0", "1/1e-999999999", "nan")),
        pytest.param(f"robustness --images {'9' * 5000}", id="long count"),
        "app --port 65536",
    ],
)
def test_number_out_of_range_is_a_usage_error(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        run_cli(command)
    message = capsys.readouterr().err.splitlines()[-1]
    assert "must be a" in message and len(message) < 200


def test_attack_avoids_the_reject_class(capsys):
    def run_attack(arguments):
        assert run_cli(f"attack seven.png --json {arguments}") == 0
        return json.loads(capsys.readouterr().out)["after"]

    for arguments in ("", "--target runner-up"):
        reject_class = run_attack(arguments)
        assert run_attack(f"{arguments} --reject-class {reject_class}") not in ("7", reject_class)


@pytest.mark.slow
def test_attack_imports_a_defence_from_the_working_directory(mnist, capsys):
    write_defence_module()
    assert run_cli("attack seven.png --target 3 --defence my_defence.posterise --out a.png") == 0
    assert mnist((4 * read_image("a.png", "mnist")).round() / 4).argmax() == 3
    assert run_cli("attack seven.png --defence my_defence.crop") == 2
    assert "my_defence.crop failed on an image of shape [1, 28, 28]" in capsys.readouterr().err


def test_existing_output_file_is_backed_up(tmp_path, capsys):
    outputs = []
    for target in (3, 8, 8):
        assert run_cli(f"attack seven.png --target {target} --out adv.png") == 0
        outputs.append((tmp_path / "adv.png").read_bytes())
    assert {path.name: path.read_bytes() for path in tmp_path.glob("adv*")} == {
        "adv.2.png": outputs[0],
        "adv.png": outputs[1],
    }
    assert "adv.2.png" in capsys.readouterr().err


def test_attack_reports_the_preprocessing_mode_and_its_alternative(digits, capsys):
    Image.fromarray(255 - convert_to_pixels(digits[4])).save("four.png")
    run_cli("attack four.png --json")
    captured = capsys.readouterr()
    assert json.loads(captured.out).items() >= {"before": "4", "reading": "prepared"}.items()
    assert "read as a drawing" in captured.err and "--reading exact" in captured.err
    run_cli("attack four.png --json --reading exact")
    assert json.loads(capsys.readouterr().out)["reading"] == "exact"


@pytest.mark.parametrize("mask_format", ["image", "text"])
def test_perturbation_stays_within_the_mask(digits, mask_format):
    mask = torch.zeros(28, 28, dtype=torch.bool)
    mask[:14] = True
    Image.fromarray(mask.numpy()).resize((280, 280)).save("top.png")
    mask_argument = "top.png" if mask_format == "image" else encode_mask(mask)
    assert run_cli(f"attack seven.png --mask {mask_argument} --out adv.png") == 0
    is_changed = (read_image("adv.png", "mnist") != digits[:1])[0, 0]
    assert is_changed[mask].any() and not is_changed[~mask].any()


def test_attack_defeats_chained_defences_and_reports_bpda(mnist, capsys):
    command = "attack seven.png --target 3 --defence blur:1 --defence bits:3 --out adv.png"
    assert run_cli(command) == 0
    assert defend(mnist, "blur:1", "bits:3")(read_image("adv.png", "mnist")).argmax() == 3
    assert "BPDA" in capsys.readouterr().out


def test_internal_error_is_not_reported_as_bad_input(monkeypatch):
    monkeypatch.setattr("cw_core.data.images.preprocess_image", lambda *_: int("bug"))
    with pytest.raises(ValueError, match="bug"):
        run_cli("attack seven.png")


@pytest.mark.slow
def test_reproduce_shows_measurements_beside_the_paper_values(tmp_path):
    assert run_cli("reproduce mnist-distilled transfer linearity --images 1") == 0
    table = (tmp_path / "results" / "mnist-distilled.md").read_text(encoding="utf-8")
    rows = read_rows(tmp_path / "results" / "mnist-distilled-100.cw-l2.csv")
    best_distance = min(float(row["distance"]) for row in rows)
    assert f"**{best_distance:.3g}**; paper: 1.7" in table


def test_csv_export_escapes_formulas():
    assert format_csv([{"class": "=1+1", "margin": -2}]).splitlines()[1] == "'=1+1,-2"
