"""Hub models, tested against the real client with a stubbed transfer and a temporary cache."""

import hashlib
import io
import json
import sys

import httpx2
import pytest
import torch
from huggingface_hub import (
    HfFileMetadata,
    constants,
    errors,
    file_download,
    hf_hub_download,
    scan_cache_dir,
)
from huggingface_hub.utils import XetFileData
from PIL import Image
from safetensors.torch import save

from cw_core import InputError, list_models, load_model, read_image
from cw_core.cli import main
from cw_core.locations import PRETRAINED
from cw_core.models import downloads, registry

PHOTO = PRETRAINED / "samples" / "imagenet" / "espresso" / "coffee.png"


class MockHub(dict):
    """The contents of the repository a/b by file name. It is offline while it is empty."""

    commit = "c" * 40
    transfer_count = 0

    def get_metadata(self, url, **_):
        if not self:
            raise errors.OfflineModeIsEnabled
        if (name := url.rpartition("/")[2]) not in self:
            response = httpx2.Response(404, request=httpx2.Request("HEAD", url))
            raise errors.RemoteEntryNotFoundError(name, response=response)
        sha256, xet_hash = (
            hashlib.new(algorithm, self[name]).hexdigest() for algorithm in ("sha256", "sha3_256")
        )
        return HfFileMetadata(
            self.commit, sha256, url, len(self[name]), XetFileData(xet_hash, name)
        )

    def transfer(self, incomplete_path, xet_file_data, **_):
        self.transfer_count += 1
        incomplete_path.write_bytes(self[xet_file_data.refresh_route])


@pytest.fixture
def hub_files(tmp_path, monkeypatch):
    """Run the real client with Xet enabled, replacing only its two network calls."""
    hub = MockHub()
    monkeypatch.setattr(file_download, "get_hf_file_metadata", hub.get_metadata)
    monkeypatch.setattr(file_download, "xet_get", hub.transfer)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    registry._load_hub_card.cache_clear()
    yield hub
    registry._load_hub_card.cache_clear()


@pytest.fixture
def remote_card(tmp_path):
    fields = json.loads((PRETRAINED / "mnist.json").read_bytes())
    (tmp_path / "remote.json").write_text(
        json.dumps(fields | {"weights": "hf://a/b/w.safetensors"})
    )
    return str(tmp_path / "remote.json")


def test_connection_failure_is_reported(hub_files, remote_card):
    with pytest.raises(InputError, match="internet connection"):
        load_model(remote_card)


def test_corrupt_cached_weights_are_reported_and_downloaded_again(hub_files, remote_card):
    hub_files["w.safetensors"] = contents = (PRETRAINED / "mnist.safetensors").read_bytes()
    file = downloads.download_file("hf://a/b/w.safetensors")
    file.chmod(0o644)
    file.write_bytes(contents[:-1000])
    hub_files.clear()
    with pytest.raises(InputError, match=r"^w.safetensors .* corrupt in the download cache"):
        load_model(remote_card)
    hub_files["w.safetensors"] = contents
    load_model(remote_card)
    assert file.read_bytes() == contents
    file.chmod(0o644)
    file.write_bytes(contents[:-1000] + bytes(1000))
    assert main(["fetch", "--model", remote_card]) == 0
    assert file.read_bytes() == contents


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin"])
def test_xet_download_is_verified_offline_and_not_repeated(hub_files, name):
    torch.save({"w": torch.ones(1)}, buffer := io.BytesIO())
    hub_files[name] = buffer.getvalue() if name == "w.bin" else save({"w": torch.ones(1)})
    file = downloads.download_file(f"hf://a/b/{name}")
    assert file.resolve().name != hashlib.sha256(hub_files[name]).hexdigest()
    hub_files.clear()
    assert downloads.download_file(f"hf://a/b/{name}", verify=True) == file
    assert hub_files.transfer_count == 1


def test_first_revision_stays_in_use_when_another_program_updates_the_cache(hub_files):
    hub_files["config.json"] = b"1"
    downloads.download_file("hf://a/b/config.json")
    hub_files["config.json"], hub_files.commit = b"2", "d" * 40
    hf_hub_download("a/b", "config.json")
    assert downloads.download_file("hf://a/b/config.json").read_bytes() == b"1"
    assert downloads.download_file(f"hf://a/b@{'d' * 40}/config.json").read_bytes() == b"2"
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_download_progress_is_monotonic():
    fractions = []
    progress_class = downloads._create_progress_class(fractions.append)
    received, written = (progress_class(total=10, mininterval=0) for _ in range(2))
    for bar, count in ((received, 5), (written, 2), (received, 5), (written, 3)):
        bar.update(count)
    assert fractions == sorted(fractions) and fractions[-1] == 1


def test_bundled_cards_pin_their_revision():
    for name in ("imagenet-mobilenet", "imagenet-resnet18", "imagenet-inception"):
        assert len(downloads._parse_uri(registry.load_card(name).weights)["revision"]) == 40


def test_timm_logits_match_and_model_is_listed_only_if_requested(hub_files, monkeypatch):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", num_classes=3).eval()
    data_config = {"input_size": [3, 64, 64], "mean": [0.4] * 3, "std": [0.2] * 3, "crop_pct": 0.9}
    config = {"architecture": "test_resnet", "num_classes": 3, "label_names": list("aba")}
    hub_files["config.json"] = json.dumps(config | {"pretrained_cfg": data_config}).encode()
    hub_files["model.safetensors"] = save(network.state_dict())
    reference_input = timm.data.create_transform(**data_config, interpolation="bicubic")(
        Image.open(PHOTO)
    )
    assert torch.allclose(
        load_model("a/b")(read_image(PHOTO, "a/b")), network(reference_input[None]), 0, 1e-3
    )
    assert registry.load_card("a/b").classes == ("a (0)", "b", "a (2)")
    assert "a/b" not in list_models()
    monkeypatch.setenv(registry.APP_MODELS_VARIABLE, "a/b")
    assert "a/b" in list_models()


@pytest.mark.parametrize(
    "crop", [{"crop_pct": 1.15}, {"crop_mode": "border"}, {"crop_mode": "squash"}]
)
def test_timm_converts_the_checkpoint_and_supplies_the_preprocessing(hub_files, crop):
    timm = pytest.importorskip("timm")
    model_args = {"embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 4}
    architecture = "swin_tiny_patch4_window7_224"
    network = timm.create_model(architecture, num_classes=2, img_size=32, **model_args).eval()
    data_config = {"input_size": [3, 32, 32], "mean": [0.4] * 3, "std": [0.2] * 3, **crop}
    config = {
        "architecture": architecture,
        "num_classes": 2,
        "model_args": model_args,
        "label_names": {"1": "dog", "0": "cat"},
        "pretrained_cfg": data_config | {"fixed_input_size": True},
    }
    hub_files["config.json"] = json.dumps(config).encode()
    obsolete = {"layers.0.blocks.0.attn.relative_position_index": torch.zeros(16, 16)}
    hub_files["model.safetensors"] = save(network.state_dict() | obsolete)
    Image.open(PHOTO).resize((400, 300)).save(buffer := io.BytesIO(), "PNG")
    transform = timm.data.create_transform(**data_config, interpolation="bicubic")
    expected = network(transform(Image.open(buffer))[None])
    assert torch.allclose(
        load_model("a/b")(read_image(buffer.getvalue(), "a/b")), expected, 0, 1e-5
    )
    assert registry.load_card("a/b").classes == ("cat", "dog")


def test_transformers_logits_match_without_running_remote_code(hub_files, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, num_labels=3, intermediate_size=8, **sizes)
    network = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_std=[0.1] * 3
    )
    for part in (network, processor):
        part.save_pretrained(tmp_path / "exported")
    hub_files.update({file.name: file.read_bytes() for file in (tmp_path / "exported").iterdir()})
    remote_code = {"auto_map": {"AutoModelForImageClassification": "own.Net"}}
    hub_files["config.json"] = json.dumps(
        json.loads(hub_files["config.json"]) | remote_code
    ).encode()
    expected = network(**processor(Image.open(PHOTO), return_tensors="pt")).logits
    assert torch.allclose(load_model("a/b")(read_image(PHOTO, "a/b")), expected, 0, 1e-3)


@pytest.mark.parametrize("name", ["ConvNextImageProcessor", "LevitImageProcessor"])
def test_crop_matches_the_transformers_processor(hub_files, tmp_path, name):
    transformers = pytest.importorskip("transformers")
    processor = getattr(transformers, name)(size={"shortest_edge": 224}, image_mean=0, image_std=1)
    processor.save_pretrained(tmp_path)
    config = {"architectures": ["ResNetForImageClassification"], "model_type": "resnet"}
    hub_files["config.json"], hub_files["model.safetensors"] = json.dumps(config).encode(), save({})
    hub_files["preprocessor_config.json"] = (tmp_path / "preprocessor_config.json").read_bytes()
    for size in ((678, 512), (512, 678)):
        Image.open(PHOTO).resize(size).save(file := tmp_path / "photo.png")
        expected = processor(Image.open(file), return_tensors="pt")["pixel_values"]
        assert (read_image(file, "a/b") - expected).abs().max() < 1e-5
    Image.new("RGB", (1, 30_000)).save(file)
    assert read_image(file, "a/b").shape == expected.shape


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"pretrained_cfg": {}}, "pip install timm"),
        ({"architectures": ["GPT2LMHeadModel"]}, "a/b is not an image classifier"),
        ({"architectures": ["OwnForImageClassification"], "model_type": "own"}, "never run"),
    ],
)
def test_unsupported_model_error_names_the_cause(hub_files, monkeypatch, config, message):
    pytest.importorskip("transformers")
    monkeypatch.setitem(sys.modules, "timm", None)
    hub_files["config.json"] = json.dumps(config).encode()
    with pytest.raises(InputError, match=message):
        load_model("a/b")
