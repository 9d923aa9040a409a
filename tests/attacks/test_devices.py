"""Device selection, and the checks that `make gpu` runs on a real GPU."""

import copy
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from cw_core import InputError, attack, defend
from cw_core.baselines import baseline
from cw_core.engine import cuda_graphs, device
from cw_core.engine.batches import map_tensors, select_rows
from cw_core.engine.device import select_device, use_exact_kernels
from cw_core.engine.network import Network
from cw_core.engine.problem import quantize_to_8_bit
from cw_core.engine.search.steps import run_steps
from cw_core.experiments.sweeps import sweep_kappa
from cw_core.locations import APP_ROOT

pytestmark = pytest.mark.filterwarnings("error:.*without CUDA graphs")
requires_gpu = pytest.mark.skipif(select_device().type == "cpu", reason="no GPU is available")
each_norm = pytest.mark.parametrize("norm", ["l2", "l0", "linf"])


@each_norm
@pytest.mark.parametrize("c", [None, 1.0])
def test_step_keeps_all_tensors_on_one_device(mnist, digits, monkeypatch, norm, c):
    checked_steps, call_function = set(), Network.call_function

    def call_also_on_meta_device(network, function, step, *arguments):
        if step not in checked_steps:
            checked_steps.add(step)
            meta_model = copy.deepcopy(network.search_model).to("meta")
            meta_network = replace(network, search_model=meta_model)
            problem, state, schedule = map_tensors(lambda tensor: tensor.to("meta"), arguments)
            state, _ = function(meta_network, step, problem, state, select_rows(schedule, slice(2)))
            assert function is run_steps and state.image.is_meta
        return call_function(network, function, step, *arguments)

    monkeypatch.setattr(Network, "call_function", call_also_on_meta_device)
    attack(mnist, digits[:2], 3, norm, c=c, steps=20)
    assert checked_steps


@pytest.mark.parametrize(
    ("name", "message"), [("cuda:99", "no such GPU"), ("mps", "no such GPU"), ("gpu", "or mps")]
)
def test_invalid_cw_device_raises_input_error(monkeypatch, name, message):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setenv("CW_DEVICE", name)
    with pytest.raises(InputError, match=message):
        select_device()


def test_mps_is_used_only_on_request(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.delenv("CW_DEVICE", raising=False)
    assert select_device().type != "mps"
    monkeypatch.setenv("CW_DEVICE", "mps")
    assert select_device().type == "mps"


def test_gpu_without_kernels_falls_back_to_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image\nAdvice")))
    monkeypatch.setattr(device, "_find_cuda_error", device._find_cuda_error.__wrapped__)
    monkeypatch.delenv("CW_DEVICE", raising=False)
    with pytest.warns(UserWarning, match=r"\(no kernel image\).*on the CPU"):
        assert select_device().type == "cpu"
    monkeypatch.setenv("CW_DEVICE", "cuda")
    with pytest.raises(InputError, match="no kernel image"):
        select_device()


@pytest.mark.parametrize("api", ["allow_tf32", "fp32_precision"])
def test_exact_kernels_disable_tf32_and_restore_it(request, api):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul

    def get_precisions():
        return [kernel.fp32_precision for kernel in (matmul, cudnn.conv, cudnn.rnn)]

    def restore_defaults():
        matmul.allow_tf32, cudnn.allow_tf32 = False, True

    request.addfinalizer(restore_defaults)
    if api == "allow_tf32":
        matmul.allow_tf32 = True
    else:
        matmul.fp32_precision, cudnn.conv.fp32_precision = "tf32", "ieee"
    initial_precisions = get_precisions()
    with use_exact_kernels():
        assert get_precisions() == ["ieee"] * 3 and cudnn.deterministic
    assert get_precisions() == initial_precisions and not cudnn.deterministic
    assert api == "fp32_precision" or (matmul.allow_tf32 and cudnn.allow_tf32)


def test_exact_kernels_leave_inherited_settings_inherited():
    code = """
import torch
from cw_core.engine.device import use_exact_kernels
backends = torch.backends
with use_exact_kernels(), backends.cudnn.flags(enabled=False):
    pass
for precision in ("tf32", "ieee", "tf32"):
    backends.fp32_precision = precision
    assert backends.cuda.matmul.fp32_precision == precision
    with use_exact_kernels():
        assert backends.cuda.matmul.fp32_precision == backends.cudnn.conv.fp32_precision == "ieee"
"""
    subprocess.run([sys.executable, "-c", code], cwd=APP_ROOT, check=True)


@requires_gpu
def test_quantization_on_gpu_equals_cpu():
    levels = torch.arange(256) / 255
    assert torch.equal(quantize_to_8_bit(levels.to(select_device())).cpu(), levels)


@requires_gpu
@each_norm
@pytest.mark.parametrize("defences", [(), ("bits:3",)])
def test_gpu_distances_match_cpu(mnist, digits, targets, monkeypatch, norm, defences):
    model = defend(mnist, *defences)
    gpu_result = attack(model, digits[:20], targets[:20], norm)
    assert gpu_result.device != "CPU"
    assert torch.equal(model(gpu_result.adversarial).argmax(1), targets[:20])
    monkeypatch.setenv("CW_DEVICE", "cpu")
    cpu_result = attack(model, digits[:20], targets[:20], norm)
    assert gpu_result.distance.mean() == pytest.approx(cpu_result.distance.mean(), rel=0.05)


@requires_gpu
@each_norm
def test_sweep_with_cuda_graphs_equals_single_attacks_without(mnist, digits, monkeypatch, norm):
    monkeypatch.setattr(cuda_graphs, "CALLS_BEFORE_CAPTURE", 0)
    trials = sweep_kappa(mnist, digits[:1], torch.tensor([3]), [0, 5, 20], norm)
    assert cuda_graphs._graphs or select_device().type != "cuda"
    monkeypatch.setattr(cuda_graphs, "DEVICE_TYPE", None)
    for trial in trials:
        expected = attack(mnist, digits[:1], 3, norm, kappa=trial.setting)
        assert torch.equal(expected.adversarial, trial.first_result.adversarial)


@requires_gpu
def test_cuda_graph_stays_valid_after_others_are_evicted(mnist, digits, targets, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "CALLS_BEFORE_CAPTURE", 0)
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPH_COUNT", 4)
    expected = attack(mnist, digits[:1], 3, c=1).adversarial
    for batch_size in range(2, 8):
        attack(mnist, digits[:batch_size], targets[:batch_size], c=1, steps=10)
        torch.cuda.empty_cache()
        assert torch.equal(attack(mnist, digits[:1], 3, c=1).adversarial, expected)
    assert baseline("JSMA-Z", mnist, digits[:20], targets[:20]).success.any()
