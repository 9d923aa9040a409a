"""Checkpoints in the formats and layouts in which they are published."""

import argparse
import collections
import datetime
import enum
import io
import os
import pickle
import struct
import tarfile
import zipfile
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from safetensors.torch import save
from torch import nn

from cw_core import InputError
from cw_core.models.checkpoints import read_state_dict

NETWORK = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(3, 4))
WEIGHTS = NETWORK.state_dict()
OTHER_WEIGHTS = {key: tensor + 1 for key, tensor in WEIGHTS.items()}
LEGACY = {"_use_new_zipfile_serialization": False}
FORMATS = {
    "zip": {},
    "before 1.6": LEGACY,
    "protocol 4": {"pickle_protocol": 4},
    "before 1.6, protocol 5": LEGACY | {"pickle_protocol": 5},
}


def serialise(checkpoint, **options):
    torch.save(checkpoint, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def add_prefix(prefix, weights=WEIGHTS):
    return {prefix + key: tensor for key, tensor in weights.items()}


def assert_equal_weights(actual, expected=WEIGHTS):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.fixture
def read(tmp_path):
    def read_contents(contents, checkpoint_key=None):
        (tmp_path / "net.th").write_bytes(contents)
        return read_state_dict(tmp_path / "net.th", WEIGHTS.keys(), checkpoint_key)

    return read_contents


class Mode(enum.Enum):
    TRAIN = 1


class AttributeDict(dict):
    pass


@pytest.mark.parametrize("file_format", FORMATS)
def test_weights_load_next_to_a_training_scripts_objects(read, file_format):
    checkpoint = {
        "state_dict": AttributeDict(add_prefix("module.")),
        "args": argparse.Namespace(out=PureWindowsPath("C:/runs"), data=PurePosixPath("/data")),
        "history": collections.defaultdict(list, loss=[np.float32(1), np.arange(3)]),
        "other": [Mode.TRAIN, datetime.date.max, {1}, b"\xff", range(2), torch.device("cpu")],
        "criterion": nn.CrossEntropyLoss(),
        "optimiser": torch.optim.SGD(NETWORK.parameters()),
        "rng": np.random.default_rng(0),
    }
    assert_equal_weights(read(serialise(checkpoint, **FORMATS[file_format])))


def test_names_from_numpy_1_windows_and_cuda_load(read):
    checkpoint = {"net": WEIGHTS, "loss": np.zeros(2), "out": PureWindowsPath("runs")}
    contents = serialise(checkpoint, **LEGACY)
    for current, foreign in (
        (b"numpy._core", b"numpy.core"),
        (b"PureWindowsPath", b"WindowsPath"),
        (b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1"),
    ):
        assert current in contents
        contents = contents.replace(current, foreign)
    assert_equal_weights(read(contents))


@pytest.mark.parametrize("file_format", FORMATS)
def test_views_parameters_and_dtypes_keep_their_values(read, file_format):
    matrix, annotated = torch.arange(12.0).view(3, 4), torch.ones(2)
    annotated.note = "an attribute"
    tensors = {"view": matrix.T[1:, ::2], "parameter": nn.Parameter(matrix), "annotated": annotated}
    tensors |= {"bfloat16": matrix.bfloat16(), "bool": matrix > 3, "empty": torch.ones(0, 2)}
    if "1.6" not in file_format:
        tensors["uint16"] = matrix.to(torch.uint16)
    assert_equal_weights(read(serialise(tensors, **FORMATS[file_format])), tensors)


def test_tar_format_of_the_first_torchvision_weights_loads(read):
    def dump(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    members = {
        "storages": dump(1, (7, "cpu", torch.FloatStorage))
        + struct.pack("<q2f", 2, 1.5, 2.5)
        + dump([]),
        "tensors": dump(1, (8, 7, None)) + struct.pack("<iiqqq", 1, 0, 2, 1, 0),
        "pickle": b"\x80\x02}U\x01wctorch.nn.parameter\nParameter\n)\x81(U\x018QNN\x88\x89tbs.",
    }
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, contents in members.items():
            (info := tarfile.TarInfo(name)).size = len(contents)
            archive.addfile(info, io.BytesIO(contents))
    assert read(buffer.getvalue())["w"].tolist() == [1.5, 2.5]


def test_safetensors_load_under_any_suffix(read):
    assert_equal_weights(read(save(dict(WEIGHTS))))


def test_weights_are_found_next_to_other_prefixes(read):
    state_dict = {"module.normalizer.mean": torch.zeros(1)} | add_prefix("module.attacker.model.")
    assert_equal_weights(read(serialise({"model": state_dict | add_prefix("module.model.")})))


def test_different_weights_under_two_prefixes_need_a_checkpoint_key(read):
    contents = serialise({"net": add_prefix("student.") | add_prefix("teacher.", OTHER_WEIGHTS)})
    with pytest.raises(InputError, match=r"checkpoint_key.*student, teacher"):
        read(contents)
    assert_equal_weights(read(contents, "teacher"), OTHER_WEIGHTS)
    assert_equal_weights(read(contents, "net.student"))


def test_prefix_is_found_without_the_batch_counters_of_later_versions(read):
    weights = {key: tensor for key, tensor in WEIGHTS.items() if "num_batches" not in key}
    assert_equal_weights(read(serialise(add_prefix("backbone.", weights), **LEGACY)), weights)


@pytest.mark.parametrize("file_format", FORMATS)
def test_code_is_named_and_never_run(read, tmp_path, file_format, recwarn):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(InputError, match=r"contains code \(a call to \w+\.mkdir\)"):
        read(serialise({"model": WEIGHTS, "hook": CreatesDirectory()}, **FORMATS[file_format]))
    assert not (tmp_path / "created").exists()
    contents = serialise({"net": NETWORK, "best": torch.ones(())}, **FORMATS[file_format])
    recwarn.clear()
    with pytest.raises(InputError, match=r"a pickled .*Sequential.*state_dict\(\)"):
        read(contents)
    assert not recwarn


def create_archive(member_name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member_name, b"")
    return buffer.getvalue()


INVALID_FILES = [
    (b"", "is empty"),
    (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    (b"<!DOCTYPE html><html>", "web page"),
    (b"\x89HDF\r\n\x1a\n", "HDF5 format, which is not supported"),
    (b"\x08\x07\x12\x07pytorch", "neither safetensors nor"),
    (pickle.dumps({"a": 1}), "plain pickle"),
    (create_archive("net.pth"), "Extract"),
    (create_archive("net/archive_format"), "torch.export"),
    (serialise({"epoch": 3}), "no state dict"),
    (serialise(WEIGHTS)[:-100], "truncated"),
    (serialise(WEIGHTS, **LEGACY)[:-10], "truncated"),
    (serialise(WEIGHTS, **LEGACY)[:300], "truncated"),
    (save(dict(WEIGHTS))[:-10], "truncated"),
]


@pytest.mark.parametrize("index", range(len(INVALID_FILES)))
def test_error_gives_the_true_reason(read, index):
    contents, message = INVALID_FILES[index]
    with pytest.raises(InputError, match=f"^net.th .*{message}"):
        read(contents)


def test_callers_safe_globals_are_kept(read):
    with torch.serialization.safe_globals([argparse.Namespace]):
        read(serialise(WEIGHTS))
        assert argparse.Namespace in torch.serialization.get_safe_globals()
