import errno
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from cw_core import InputError, training
from cw_core.locations import PRETRAINED
from cw_core.models.cards import read_card
from cw_core.models.recipes import RECIPES


@pytest.fixture
def small_dataset(tmp_path):
    with np.load(PRETRAINED / "samples" / "mnist.npz") as samples:
        x, y = samples["x_test"], samples["y_test"]
    np.savez(
        tmp_path / "tiny.npz",
        x_train=x[:512],
        y_train=y[:512],
        x_test=x[512:700],
        y_test=y[512:700],
    )
    return tmp_path / "tiny.npz"


@pytest.mark.slow
def test_training_learns_and_is_seeded(tmp_path, small_dataset, monkeypatch):
    monkeypatch.setitem(
        RECIPES, "mnist-distilled-2", replace(RECIPES["mnist-distilled-2"], batch_size=16)
    )
    accuracies = [
        training.train_model("mnist-distilled-2", tmp_path / run, small_dataset, epochs=2)
        for run in "ab"
    ]
    first, second = (read_card(tmp_path / run / "mnist-distilled-2.json") for run in "ab")
    assert first.accuracy == accuracies[0] > 0.3
    for file in (first.weights, first.teacher):
        assert (first.file.parent / file).read_bytes() == (second.file.parent / file).read_bytes()


@pytest.mark.slow
def test_retraining_preserves_the_weights_of_a_renamed_card(tmp_path, small_dataset):
    training.train_model("mnist-distilled-2", tmp_path, small_dataset, epochs=1)
    (tmp_path / "mnist-distilled-2.json").rename(tmp_path / "mine.json")
    original_files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    training.train_model("mnist-distilled-2", tmp_path, small_dataset, epochs=2)
    assert all(file.read_bytes() == contents for file, contents in original_files.items())
    card = read_card(tmp_path / "mnist-distilled-2.json")
    assert not {tmp_path / card.weights, tmp_path / card.teacher} & set(original_files)


def test_unwritable_destination_is_rejected_before_the_data_is_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"directory .*file for models"):
        training.train_model("mnist", tmp_path / "file" / "models", tmp_path / "absent.npz")


def test_full_disk_leaves_no_partial_weights(tmp_path, small_dataset, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(training, "_fit_model", lambda *_: None)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match=r"mnist\.safetensors: No space left"):
        training.train_model("mnist", tmp_path / "out", small_dataset)
    assert not list((tmp_path / "out").iterdir())


def test_interrupted_training_leaves_no_model(tmp_path, small_dataset, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.optim.AdamW, "zero_grad", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        training.train_model("mnist", tmp_path / "out", small_dataset)
    assert not list((tmp_path / "out").iterdir())
