"""The Attack page, and the sidebar controls and query parameters that all pages share."""

import io
import json
import math
import shutil
from urllib.parse import urlencode

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from cw_core import InputError, attack, load_samples
from cw_core.data.images import convert_to_pixels, encode_png
from cw_core.display.colours import TARGET
from cw_core.engine.mask_text import encode_mask
from cw_core.engine.network import Network
from cw_core.experiments.minimum_c import find_minimum_c
from cw_core.experiments.scales import list_c_values
from cw_core.locations import APP_ROOT, PRETRAINED
from cw_core.models.registry import find_cards
from cw_core.report.export import BatchPosition, build_python_snippet
from pages.controls import examples
from pages.controls.examples import EXAMPLES, find_available_examples
from pages.jobs import models
from pages.jobs.cache import RESULT_CACHE


def upload_png(page, file_bytes):
    page.app.file_uploader[0].set_value(("mine.png", file_bytes, "image/png"))
    page.run()


@pytest.mark.parametrize(
    "query",
    [
        "model=nope",
        "target=10",
        "kappa=1e99",
        "kappa=lots",
        "kappa=nan",
        "c=-1",
        "image=1000",
        "image=²",
        "norm=l1",
        "kapa=3",
        "image=own",
    ],
)
def test_invalid_query_param_is_reported_and_ignored(open_page, query):
    page = open_page("attack", query)
    assert f"Ignored {query}" in page.get_text("error")
    assert "turns “7” into “2”" in page.get_text()


def test_edge_cases_are_explained(open_page):
    assert "already predicts “7”" in open_page("attack", "target=7").get_text()
    misclassified_page = open_page("attack", "model=cifar10&image=35")
    assert "wrong before any attack" in misclassified_page.get_text("notice")
    assert "is too large" in open_page("attack", "c=1000").get_text("notice")


@pytest.mark.parametrize("kappa", [0, 15])
def test_untargeted_attack_and_its_snippet_leave_the_label(open_page, kappa):
    page = open_page("attack", f"model=cifar10&image=35&target=none&kappa={kappa}")
    label = int(load_samples("cifar10")[1][35])
    label_name = find_cards()[0]["cifar10"].classes[label]
    assert f"already misclassifies this “{label_name}”" in page.get_text()
    assert page.get_pixels("attack", 2).any() == bool(kappa)
    page.click_button("Download")
    exec(page.app.code[0].value, namespace := {})
    result = namespace["result"]
    assert result.logits.argmax() != label
    assert np.array_equal((255 * result.adversarial[0]).round(), page.get_pixels("attack", 1))


@pytest.mark.parametrize(
    ("page_name", "kappa"), [("compare_attacks", 0), ("your_turn", 0), ("logit_path", 15)]
)
def test_other_pages_report_a_misclassified_image(open_page, page_name, kappa):
    page = open_page(page_name, f"model=cifar10&image=35&target=none&kappa={kappa}")
    if page.run_buttons:
        page.click_button("Run")
    assert "already misclassifies this" in page.get_text()


@pytest.mark.slow
def test_fixed_c_explanation_matches_the_outcome(open_page):
    assert "distance outweighs f" in open_page("attack", "target=3&c=0.2").get_text("notice")
    assert "now double c" in open_page("attack", "target=3&norm=l0&c=1").get_text("notice")
    for norm in ("l0", "linf"):
        page = open_page("attack", f"target=3&norm={norm}&c=1000")
        assert "double c" not in page.get_text("notice") and "1000" in page.app.latex[0].value
    assert r"\tau =" in page.app.latex[0].value


def test_untargeted_margin_names_the_original_class(open_page):
    frame = open_page("attack", "target=none&kappa=5").initial_frames["attack"]
    probabilities = {bar["label"]: bar["fraction"] for bar in frame["bars"]}
    margin = float(dict(frame["metrics"])["Margin over “7”"])
    expected = math.log(max(probabilities.values()) / probabilities["7"])
    assert margin == pytest.approx(expected, abs=0.01)


def test_failure_is_marked_and_shows_next_steps(open_page):
    for query, is_failure in (("target=3&c=0.01", True), ("target=3", False)):
        page = open_page("attack", query)
        frame = page.initial_frames["attack"]
        assert frame["is_failure"] == frame["images"][1]["is_failure"] == is_failure
        assert any("not show that" in caption.value for caption in page.app.caption) == is_failure


@pytest.mark.parametrize("label", EXAMPLES)
def test_example_reaches_99_percent_target_probability(open_page, label):
    if label not in find_available_examples(find_cards()[0]):
        pytest.skip("its weights are not on this machine")
    page = open_page("attack", urlencode(EXAMPLES[label]))
    frame = page.initial_frames["attack"]
    assert next(bar["fraction"] for bar in frame["bars"] if bar["colour"] == TARGET) > 0.99
    if EXAMPLES[label]["model"] != "mnist" and "norm" not in EXAMPLES[label]:
        assert np.abs(page.get_pixels("attack", 1) - page.get_pixels("attack", 0)).mean() < 2


def test_url_starts_no_download_and_default_example_needs_none(open_page, monkeypatch):
    for module in (models, examples):
        monkeypatch.setattr(
            module, "has_weights_on_disk", lambda card: bool(card.local_weights_path)
        )
    monkeypatch.delattr(models, "fetch_weights")
    page = open_page("attack", "model=imagenet-inception")
    assert "not on this machine" in page.get_text("notice")
    with pytest.raises(InputError, match="To download"):  # as when Transfer loads its victim model
        models.load_shared_model(find_cards()[0]["imagenet-resnet18"])
    page = open_page("attack")
    assert "changes from “cat”" in page.get_text() and not page.app.query_params


def test_mask_constrains_the_attack_and_the_exported_snippet(open_page, digits, capsys):
    mask = digits[0, 0] == 0
    page = open_page("attack", f"target=3&region={encode_mask(mask)}")
    perturbation = page.get_pixels("attack", 2)[0]
    assert "within the mask turns “7” into “3”" in page.get_text()
    assert perturbation[mask].any() and not perturbation[~mask].any()
    page.click_button("Download")
    exec(page.app.code[0].value, namespace := {})
    snippet_pixels = (255 * namespace["result"].adversarial[0]).round()
    assert np.array_equal(snippet_pixels, page.get_pixels("attack", 1))
    assert "success: True" in capsys.readouterr().out


def test_minimum_c_succeeds_and_half_of_it_fails(mnist, digits):
    c_values = [c for c in list_c_values(1) if 0.1 < c < 1][::6]
    minimum_c = find_minimum_c(mnist, digits[:1], c_values, targets=3)
    result = attack(mnist, digits[[0, 0]], 3, c=[minimum_c, minimum_c / 2])
    assert result.success.tolist() == [True, False]


def test_cached_result_runs_no_attack(open_page, monkeypatch):
    expected = open_page("attack", "image=4&target=1").get_text()
    monkeypatch.delattr(Network, "call_function")
    assert open_page("attack", "image=4&target=1").get_text() == expected
    assert open_page("logit_path", "image=4&target=1").charts


def test_pinned_result_is_compared_with_the_current_one(open_page):
    page = open_page("attack", "image=0")
    page.click_button("Pin")
    assert "Change a setting" in page.get_text()
    page.update_query_params(kappa="10")
    pinned_l2, current_l2 = (
        np.linalg.norm(page.get_pixels(name, 2)) / 255 for name in ("pinned", "attack")
    )
    assert (
        f"attack, κ is 10 instead of 0. The L2 distance goes from {pinned_l2:.3g} to "
        f"{current_l2:.3g}."
    ) in page.get_text()
    assert (page.table["pinned"][0], page.table["current"][0]) == ("0", "10")


def test_pinned_comparison_distinguishes_masks_of_equal_size(open_page):
    mask = torch.ones(28, 28, dtype=torch.bool).tril(14)
    page = open_page("attack", f"target=3&region={encode_mask(mask)}")
    page.click_button("Pin")
    page.update_query_params(region=encode_mask(mask.T), target="2")
    assert "the target is “2” instead of “3” and the mask is different." in page.get_text()


def test_network_list_starts_with_the_main_networks_and_keeps_every_name(open_page):
    selectbox = open_page("attack", "model=mnist-distilled-5").app.selectbox(key="attack/model")
    assert selectbox.value == "mnist-distilled-5"
    assert selectbox.options[:2] == ["MNIST digits, no defence", "CIFAR-10 photos, no defence"]
    assert selectbox.options[-6:] == [f"MNIST, distilled at T = {t}" for t in (1, 2, 5, 10, 20, 50)]
    assert len(set(selectbox.options)) == len(find_cards()[0])


def test_upload_is_private_to_its_session_and_survives_an_invalid_upload(open_page, digits):
    page = open_page("attack", "target=8")
    for file_bytes in (encode_png(convert_to_pixels(digits[4])), b"not an image"):
        upload_png(page, file_bytes)
        assert "turns “4” into “8”" in page.get_text()
    assert "not a PNG" in "".join(element.proto.body for element in page.app.sidebar.get("html"))
    assert "turns “7” into “8”" in open_page("attack", "target=8&image=own").get_text()
    page.click_button("Remove my image")
    assert "turns “7” into “8”" in page.get_text() and not page.get_text("error")


def test_removing_an_upload_deletes_its_cached_and_pinned_results(open_page, digits):
    page = open_page("attack", "target=8")
    cached_keys = set(RESULT_CACHE._entries)
    upload_png(page, encode_png(convert_to_pixels(digits[4].roll(1, 1))))
    page.click_button("Pin")
    upload_png(page, encode_png(convert_to_pixels(digits[4].roll(2, 1))))
    assert "Pinned:" in page.get_text() and set(RESULT_CACHE._entries) - cached_keys
    page.click_button("Remove my image")
    assert "Pinned:" not in page.get_text() and set(RESULT_CACHE._entries) <= cached_keys

    page.click_button("Pin")
    upload_png(page, encode_png(convert_to_pixels(digits[4].roll(1, 1))))
    page.click_button("Remove my image")
    assert "Pinned:" in page.get_text()  # the pinned image is a sample


def test_ambiguous_upload_reports_its_preprocessing_mode(open_page, digits):
    inverted_pixels = 255 - convert_to_pixels(digits[4])
    Image.fromarray(inverted_pixels).save(buffer := io.BytesIO(), "PNG")
    page = open_page("attack", "target=8")
    upload_png(page, buffer.getvalue())
    assert "read as a drawing" in page.get_text("notice") and "turns “4”" in page.get_text()
    page.click_button("Read it as it is")
    assert np.array_equal(page.get_pixels("attack", 0)[0], inverted_pixels)
    page.set_widget("selectbox", "model", "cifar10")
    assert page.get_pixels("attack", 0).mean() > 200


def test_replaced_weights_are_reloaded_and_low_accuracy_is_reported(
    open_page, tmp_path, monkeypatch
):
    shutil.copy(PRETRAINED / "mnist.json", tmp_path / "mine.json")
    weights = load_file(PRETRAINED / "mnist.safetensors")
    save_file(weights, tmp_path / "mnist.safetensors")
    monkeypatch.setenv("CW_MODELS", str(tmp_path))
    page = open_page("attack", "model=mine&target=3")
    assert "turns “7” into “3”" in page.get_text() and not page.get_text("error")
    reversed_class_weights = {
        name: weight.flip(0) if len(weight) == 10 else weight for name, weight in weights.items()
    }
    save_file(reversed_class_weights, tmp_path / "mnist.safetensors")
    page.run()
    assert "turns “2” into “3”" in page.get_text() and "0 of 200" in page.get_text("error")


def test_unused_controls_are_hidden_and_image_sets_use_the_target(open_page, monkeypatch):
    monkeypatch.setenv("CW_MODELS", str(APP_ROOT / "tests" / "version_1" / "models"))
    monkeypatch.syspath_prepend(APP_ROOT / "tests" / "version_1")  # has a fast linear model
    page = open_page("transfer", "model=cifar10&images=30&norm=l0&c=5&target=3")
    assert not page.app.sidebar.segmented_control and "transfer-settings" not in page.viewers
    assert page.app.query_params["norm"] == "l0"  # kept for the other pages
    page = open_page("compare_attacks", "model=mine&images=10&norm=l0&target=7")
    assert "10 images" in page.get_text() and "“7”" in page.get_text() + page.get_text("note")


def test_class_names_and_query_params_are_html_escaped(open_page, tmp_path, monkeypatch):
    class_names = [f"<img src=x onerror=a({index})>" for index in range(10)]
    card = json.loads((PRETRAINED / "mnist.json").read_bytes()) | {"classes": class_names}
    (tmp_path / "markup.json").write_text(json.dumps(card))
    (tmp_path / "invalid.json").write_text("{")
    shutil.copy(PRETRAINED / "mnist.safetensors", tmp_path)
    monkeypatch.setenv("CW_MODELS", str(tmp_path))
    page = open_page("attack", "model=markup&norm=<img src=y>")
    assert class_names[7] in page.get_text() and "invalid.json" in page.get_text("error")
    assert "<img src" not in "".join(page.html_bodies) + json.dumps(page.charts)


@pytest.mark.parametrize("batch", [None, BatchPosition("kappa", [0.0, 5.0, 10.0], 1)])
def test_exported_snippet_reproduces_the_attack(mnist, digits, batch):
    attack_kwargs = {"targets": 6, "norm": "linf", "kappa": 5.0}
    exec(build_python_snippet("mnist", 3, attack_kwargs, batch), namespace := {})
    kappas = batch.values if batch else [5.0]
    expected = attack(mnist, digits[[3] * len(kappas)], 6, "linf", kappas)[kappas.index(5)]
    assert torch.equal(namespace["result"].adversarial, expected.adversarial)
