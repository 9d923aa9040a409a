import argparse
import json
import shutil
import sys
import threading
import zipfile
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

from cw_core import InputError, attack, list_models, load_model
from cw_core.defences import DefendedModel
from cw_core.locations import PRETRAINED
from cw_core.models.building import build_model
from cw_core.models.cards import get_card_version
from cw_core.models.registry import find_cards, load_card


@pytest.fixture
def add_card(tmp_path, monkeypatch):
    monkeypatch.setenv("CW_MODELS", str(tmp_path))
    shutil.copy(PRETRAINED / "mnist.safetensors", tmp_path)

    def write_card(name, encoding="utf-8", **overrides):
        fields = json.loads((PRETRAINED / "mnist.json").read_bytes()) | overrides
        text = json.dumps({key: value for key, value in fields.items() if value is not None})
        (tmp_path / f"{name}.json").write_text(text, encoding=encoding)

    return write_card


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_card_loads_in_windows_encodings(add_card, digits, encoding):
    add_card("custom", encoding)
    assert load_model("custom")(digits[:1]).argmax() == 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"samples": None}, '"samples" is missing'),
        ({"weights": "model.onnx"}, "ONNX format, which is not supported"),
        ({"weights": "model.h5"}, "HDF5 format, which is not supported"),
        ({"weights": "absent.safetensors"}, "not in its directory"),
        ({"resize": 20}, "at least"),
        ({"mean": [0, 0, 0]}, "each channel"),
        ({"std": [0]}, "positive"),
        ({"input_sise": [1, 28, 28]}, "input_sise"),
        ({"architecture": "no.such_thing"}, "building no.such_thing"),
        ({"classes": ["a", "b"]}, "names 2 classes"),
        ({"input_size": [1, 64, 64]}, "running it"),
    ],
)
def test_invalid_card_is_reported_and_other_cards_are_listed(add_card, overrides, message):
    add_card("invalid", **overrides)
    add_card("valid")
    assert {"mnist", "valid"} <= set(list_models())
    with pytest.raises(InputError, match=f"invalid.json.*{message}"):
        load_model("invalid")


def test_user_card_cannot_replace_a_bundled_card(add_card):
    add_card("mnist")
    cards, errors = find_cards()
    assert cards["mnist"].file.parent == PRETRAINED
    assert "Rename" in errors[0]


def test_mean_and_std_accept_scalars(add_card, mnist, digits):
    add_card("custom", mean=0.5, std=1)
    assert torch.equal(load_model("custom")(digits[:2]), mnist(digits[:2]))


def test_missing_classes_are_inferred_and_duplicates_are_numbered(add_card, tmp_path):
    for name in "jihgfedcba":
        (tmp_path / "letters" / name).mkdir(parents=True)
    add_card("default", classes=None)
    add_card("inferred", classes=None, samples="letters")
    add_card("duplicated", classes=list("abcdefghia"))
    names = "default", "inferred", "duplicated"
    default, inferred, duplicated = (build_model(load_card(name)).card.classes for name in names)
    assert (default, inferred) == (tuple("0123456789"), tuple("abcdefghij"))
    assert duplicated == ("a (0)", *"bcdefghi", "a (9)")


def test_wrong_std_warns_on_loading(add_card):
    add_card("custom", std=300)
    with pytest.warns(UserWarning, match="of 200 labelled samples.*99.6%.*mean and std"):
        load_model("custom")


def add_key_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


CHECKPOINTS = {
    "plain": lambda weights: weights,
    "DataParallel": lambda weights: add_key_prefix("module.", weights),
    "compiled": lambda weights: {"model": add_key_prefix("_orig_mod.module.", weights), "epoch": 3},
    "Lightning": lambda weights: {
        "state_dict": add_key_prefix("net.", weights),
        "hyper_parameters": {"lr": 1},
    },
    "training script": lambda weights: {
        "my_net": weights,
        "optimiser": {"state": {0: {"step": torch.ones(())}}},
        "best": np.float64(0.99),
        "loss": torch.ones(()),
        "args": argparse.Namespace(out=Path("runs")),
    },
}


@pytest.mark.parametrize("layout", CHECKPOINTS)
def test_common_checkpoint_layouts_load(add_card, tmp_path, mnist, digits, layout):
    torch.save(CHECKPOINTS[layout](mnist[1].state_dict()), tmp_path / "net.pth")
    add_card("custom", weights="net.pth")
    assert torch.equal(load_model("custom")(digits[:2]), mnist(digits[:2]))


def test_checkpoint_key_selects_a_state_dict(add_card, tmp_path, mnist, load_cached_model, digits):
    state_dicts = {
        "first": mnist[1].state_dict(),
        "last": load_cached_model("mnist-robust")[1].state_dict(),
    }
    torch.save(state_dicts, tmp_path / "net.pt")
    add_card("ambiguous", weights="net.pt")
    with pytest.raises(InputError, match=r"checkpoint_key.*first, last"):
        load_model("ambiguous")
    add_card("explicit", weights="net.pt", checkpoint_key="last", accuracy=None)
    assert torch.equal(
        load_model("explicit")(digits[:2]), load_cached_model("mnist-robust")(digits[:2])
    )


def test_pickled_model_and_truncated_file_are_rejected(add_card, tmp_path, mnist):
    torch.save(mnist, file := tmp_path / "net.pt")
    add_card("custom", weights="net.pt")
    with pytest.raises(InputError, match=r"contains code.*state_dict"):
        load_model("custom")
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match="truncated"):
        load_model("custom")


def test_torchscript_archive_is_rejected_with_a_remedy(add_card, tmp_path, mnist):
    torch.save(mnist[1].state_dict(), file := tmp_path / "net.pt")
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("net/constants.pkl", b"")  # the record by which torch detects the format
    add_card("custom", weights="net.pt")
    with pytest.raises(InputError, match=r"net.pt .*TorchScript archive.*state_dict"):
        load_model("custom")


MODULE_TEMPLATE = """
from types import SimpleNamespace
from torch import nn
from settings import FACTOR

class Net(nn.Module):
    def forward(self, x):
        z = FACTOR * x.flatten(1)[:, :2]
        return {}
"""


def write_card_with_modules(directory, output="z", factor=1):
    directory.mkdir(exist_ok=True)
    (directory / "model.py").write_text(MODULE_TEMPLATE.replace("{}", output))
    (directory / "settings.py").write_text(f"FACTOR = {factor}")
    card = {"architecture": "model.Net", "weights": "included", "input_size": [1, 1, 2]}
    (directory / "net.json").write_text(json.dumps(card | {"samples": "none"}))
    return directory / "net.json"


@pytest.mark.parametrize(
    "output",
    [
        "z, x.expand(-1, 1, 2, 2)",
        "{'logits': z}",
        "SimpleNamespace(logits=z)",
        "z.squeeze()",
        "z[:, 1]",
        "z[:, 1:]",
    ],
)
def test_all_output_types_are_converted_to_logits(tmp_path, output):
    model = load_model(write_card_with_modules(tmp_path, output))
    for batch_size in (1, 3):
        assert (
            model(torch.tensor([0.0, 1]).expand(batch_size, 1, 1, 2)).tolist()
            == [[0, 1]] * batch_size
        )


def test_local_modules_are_reimported_and_isolated(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "model", caller_module := ModuleType("model"))
    built_models, versions = [], set()
    for directory, factor in (("a", 2), ("b", 3), ("a", 4)):
        card = load_card(write_card_with_modules(tmp_path / directory, factor=factor))
        built_models.append(build_model(card))
        versions.add(get_card_version(card))
    assert [float(built.model(torch.ones(1, 1, 1, 2))[0, 0]) for built in built_models] == [2, 3, 4]
    assert len({built.architecture_digest for built in built_models}) == len(versions) == 3
    assert sys.modules["model"] is caller_module


def write_card_for_function(directory, body):
    directory.mkdir(exist_ok=True)
    (directory / "model.py").write_text(
        f"import torch\nfrom torch import nn\nimport cw_core\n\ndef build():\n    {body}"
    )
    card = {"architecture": "model.build", "weights": "included", "input_size": [1, 1, 2]}
    (directory / "net.json").write_text(json.dumps(card | {"samples": "none"}))
    return directory / "net.json"


LINEAR = "nn.Sequential(nn.Flatten(), nn.Linear(2, 3))"


def test_exported_module_loads_from_a_card_and_takes_any_batch_size(tmp_path):
    network, images = nn.Sequential(nn.Flatten(), nn.Linear(2, 3)), torch.rand(3, 1, 1, 2)
    torch.export.save(torch.export.export(network, (images[:1],)), file := tmp_path / "net.pt2")
    card = write_card_for_function(tmp_path, f"return torch.export.load({str(file)!r}).module()")
    model = load_model(card).eval()
    assert torch.allclose(model(images), network(images), atol=1e-6)
    assert attack(model, images, steps=5).adversarial.shape == images.shape


def test_defended_network_keeps_its_structure(tmp_path):
    body = f"return cw_core.defend({LINEAR}.double(), 'bits:1')"
    model, images = load_model(write_card_for_function(tmp_path, body)), torch.rand(3, 1, 1, 2)
    assert isinstance(model, DefendedModel)
    assert torch.equal(model(images), model.network(images.round()))


def test_building_does_not_rewind_the_generator_of_another_thread(tmp_path, monkeypatch):
    draws = []

    def draw_in_thread():
        thread = threading.Thread(target=lambda: draws.append(torch.rand(4).tolist()))
        thread.start()
        thread.join()

    monkeypatch.setattr(nn, "draw_in_thread", draw_in_thread, raising=False)
    load_model(write_card_for_function(tmp_path, f"nn.draw_in_thread(); return {LINEAR}"))
    draw_in_thread()
    assert len(draws) == 2 and draws[0] != draws[1]


@pytest.mark.parametrize("context", ["torch.no_grad()", "torch.random.fork_rng([])"])
def test_constructor_gets_its_own_seed_and_the_callers_state_is_kept(tmp_path, context):
    with torch.random.fork_rng([]):
        torch.manual_seed(42)
        expected = nn.Linear(2, 3).weight
    state = torch.get_rng_state()
    body = f"with {context}: torch.manual_seed(42); return {LINEAR}"
    assert torch.equal(load_model(write_card_for_function(tmp_path, body))[1][1].weight, expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "message"), [("a.onnx", "not supported"), ("a.th", "Save a card")]
)
def test_weights_file_as_the_model_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        load_model(f"directory/{name}")


def test_replacing_weights_changes_the_card_version(add_card, tmp_path):
    add_card("custom")
    initial_version = get_card_version(load_card("custom"))
    assert get_card_version(load_card("custom")) == initial_version
    shutil.copy2(PRETRAINED / "mnist-robust.safetensors", tmp_path / "mnist.safetensors")
    assert get_card_version(load_card("custom")) != initial_version
