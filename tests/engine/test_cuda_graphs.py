"""CUDA graph capture and replay, emulated on the CPU.

A capture records each operation once, and a replay repeats them on the same buffers, as CUDA does.
A step that synchronises with the host fails. One that depends on anything but its arguments gives
a different result.
"""

import gc
import importlib
from collections import OrderedDict
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cw_core import attack, defend, load_model
from cw_core.baselines import baseline
from cw_core.engine import cuda_graphs
from cw_core.engine.network import Network
from cw_core.engine.task import prepare_task
from tests.engine.conftest import add_preprocessing

pytestmark = pytest.mark.filterwarnings("error:This model runs without")
HOST_SYNCHRONIZING_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}


class FakeGraph(TorchDispatchMode):
    """A substitute for torch.cuda.CUDAGraph that records operators and runs them again."""

    def __init__(self, events):
        super().__init__()
        self.events, self.operations, self.pool_handle = events, [], None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        has_boolean_index = "index" in func.__name__ and any(
            getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1:2])
        )
        if has_boolean_index or func.overloadpacket.__name__ in HOST_SYNCHRONIZING_OPS:
            raise RuntimeError(f"{func} is not permitted when a stream is capturing")
        output = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operations.append((func, args, kwargs or {}, output))
        return output

    @torch.no_grad()
    def replay(self):
        self.events.append("replay")
        for func, args, kwargs, buffers in self.operations:
            values = func(*args, **kwargs)
            if torch.is_tensor(buffers):
                buffers, values = [buffers], [values]
            for buffer, value in zip(buffers, values, strict=True):
                if buffer is not None:
                    buffer.data.copy_(value)

    def pool(self):
        return self.pool_handle


class FakeCuda:
    """A substitute for torch.cuda that logs captures, replays and cuBLAS workspace clears."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.events, self.pool_handles, self.is_capturing = [], [], False

    def enable_graphs(self, calls_before_capture=1):
        patch = self.monkeypatch.setattr
        for name, fake in {
            "CUDAGraph": lambda: FakeGraph(self.events),
            "graph": self.capture_graph,
            "stream": nullcontext,
            "current_device": int,
            "current_stream": Mock(),
            "empty_cache": Mock(),
            "is_current_stream_capturing": lambda: self.is_capturing,
        }.items():
            patch(torch.cuda, name, fake)
        patch(torch._C, "_cuda_clearCublasWorkspaces", self.clear_workspaces, raising=False)
        patch(torch.Tensor, "is_cpu", False, raising=False)
        patch(cuda_graphs, "_get_capture_stream", Mock())
        patch(cuda_graphs, "_graphs", OrderedDict())
        patch(cuda_graphs, "DEVICE_TYPE", "cpu")
        patch(cuda_graphs, "CALLS_BEFORE_CAPTURE", calls_before_capture)

    def clear_workspaces(self):
        self.events.append("clear")

    @contextmanager
    def capture_graph(self, graph, pool, stream, capture_error_mode):
        graph.pool_handle = pool or object()
        self.pool_handles.append(graph.pool_handle)
        self.events.append("capture")
        self.is_capturing = True
        try:
            with graph:
                yield
        finally:
            self.is_capturing = False


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setenv("CW_DEVICE", "cpu")
    return FakeCuda(monkeypatch)


@pytest.fixture
def model():
    """Return a new model, which has no graphs or call counts from another test."""
    return load_model("mnist")


def assert_results_equal(expected, actual):
    assert torch.equal(expected.adversarial, actual.adversarial)
    for expected_trace, actual_trace in zip(expected.trace, actual.trace, strict=True):
        assert torch.equal(expected_trace.image, actual_trace.image)
        assert torch.equal(expected_trace.margin, actual_trace.margin)


def compute_gradient(network, problem):
    return network.compute_logits_and_gradient(problem, problem.x)[1]


LOWER_ROWS_MASK = torch.arange(28)[:, None].expand(28, 28) >= 8
ATTACKS = {
    "l2": lambda model, x: attack(model, x, 3),
    "l0, mask": lambda model, x: attack(model, x, 3, "l0", steps=80, mask=LOWER_ROWS_MASK),
    "linf, untargeted": lambda model, x: attack(model, x, None, "linf", steps=50),
    "fixed c, mask": lambda model, x: attack(model, x, 3, c=1, steps=40, mask=LOWER_ROWS_MASK),
    "fixed c, linf": lambda model, x: attack(model, x, 3, "linf", c=1e-4, steps=40),
    "bits, blur": lambda model, x: attack(defend(model, "bits:3", "blur:1"), x, 3, steps=30),
    "median, alternating gradients": lambda model, x: attack(defend(model, "median:3"), x[:1], 3),
    "sqrt": lambda model, x: attack(add_preprocessing(model, torch.sqrt), x, 3, steps=30),
    "JSMA": lambda model, x: baseline("JSMA-Z", model, x, 3),
    "DeepFool": lambda model, x: baseline("DeepFool", model, x),
}


@pytest.mark.parametrize("attack_name", ATTACKS)
@pytest.mark.slow
def test_replay_matches_eager_result_bit_for_bit(cuda, model, digits, attack_name):
    expected = ATTACKS[attack_name](model, digits[:2])
    cuda.enable_graphs(calls_before_capture=0)
    assert_results_equal(expected, ATTACKS[attack_name](model, digits[:2]))
    assert cuda.events.count("replay") > cuda.events.count("capture") > 0


@pytest.mark.parametrize("module_name", ["transforms", "transforms.v2"])
def test_model_with_torchvisions_normalize_is_captured(cuda, model, digits, module_name):
    transforms = importlib.import_module(f"torchvision.{module_name}")
    normalized = torch.nn.Sequential(transforms.Normalize([0.5], [1.0]), model[1])
    expected = attack(model, digits[:1], 3, steps=20)
    cuda.enable_graphs(calls_before_capture=0)
    result = attack(normalized, digits[:1], 3, steps=20)
    assert result.distance == pytest.approx(expected.distance, rel=0.02)
    assert "replay" in cuda.events and type(normalized[0]) is transforms.Normalize


def test_graph_is_reused_for_another_image_target_kappa_and_c(cuda, model, digits):
    expected = attack(model, digits[1:2], 4, kappa=5, c=5, steps=20)
    cuda.enable_graphs()
    attack(model, digits[:1], 3, c=1, steps=20)
    assert_results_equal(expected, attack(model, digits[1:2], 4, kappa=5, c=5, steps=20))
    assert cuda.events.count("capture") == 1


def test_true_and_bpda_gradients_have_separate_graphs(cuda, model, digits):
    cuda.enable_graphs(calls_before_capture=0)
    defended, gradients = defend(model, "median:3"), []
    for _ in range(2):
        task = prepare_task(defended, digits[:1], 3)
        for network in (task.network, task.network.alternative):
            gradients.append(network.call_function(compute_gradient, task.problem))
            assert torch.equal(gradients[-1], compute_gradient(network, task.problem))
    assert not torch.equal(*gradients[:2]) and cuda.events.count("capture") == 2


def test_only_recurring_shapes_are_captured(cuda, model, digits):
    cuda.enable_graphs(cuda_graphs.CALLS_BEFORE_CAPTURE)
    for batch_size in (1, 2, 3, *[4] * 10):
        network, problem, *_ = prepare_task(model, digits[:batch_size], 3)
        network.call_function(compute_gradient, problem)
    assert cuda.events.count("capture") == 1


def test_graphs_share_a_pool_and_stale_or_excess_graphs_are_evicted(cuda, digits, monkeypatch):
    cuda.enable_graphs(calls_before_capture=0)
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPH_COUNT", 3)
    unchanged, modified = load_model("mnist"), load_model("mnist")

    def run_and_count_graphs(model, batch_size=1):
        network, problem, *_ = prepare_task(model, digits[:batch_size], 3)
        replayed = network.call_function(compute_gradient, problem)
        assert torch.equal(replayed, compute_gradient(network, problem))
        return len(cuda_graphs._graphs)

    assert run_and_count_graphs(unchanged) == 1
    assert run_and_count_graphs(modified) == 2
    modified[1][-1].weight.data.neg_()
    prepare_task(modified, digits[:1])
    gc.collect()
    assert run_and_count_graphs(modified) == 2
    assert run_and_count_graphs(unchanged, batch_size=2) == 3
    assert run_and_count_graphs(unchanged, batch_size=3) == 3
    assert len(set(cuda.pool_handles)) == 1
    assert cuda.events == ["clear", "capture", "clear", "replay"] * 5


def test_model_that_runs_on_the_host_is_never_captured(cuda, model, digits):
    cuda.enable_graphs()
    assert attack(defend(model, "jpeg:50"), digits[:1], steps=40) and not cuda.events


@pytest.mark.parametrize("is_during_capture", [True, False])
def test_out_of_memory_frees_graphs_and_retries(
    cuda, model, digits, monkeypatch, is_during_capture
):
    expected = attack(model, digits[:2], 3, steps=40)
    cuda.enable_graphs()
    attack(model, digits[:1], 3, steps=40)
    old_keys, original_forward, errors = set(cuda_graphs._graphs), Network.forward, []

    def forward_with_low_memory(*arguments):
        if old_keys & cuda_graphs._graphs.keys() and cuda.is_capturing == is_during_capture:
            errors.append(True)
            raise torch.OutOfMemoryError
        return original_forward(*arguments)

    monkeypatch.setattr(Network, "forward", forward_with_low_memory)
    with pytest.warns(match="without CUDA graphs") if is_during_capture else nullcontext():
        assert_results_equal(expected, attack(model, digits[:2], 3, steps=40))
    assert errors and not old_keys & cuda_graphs._graphs.keys()


def test_failed_capture_is_not_retried(cuda, model, digits):
    cuda.enable_graphs()
    uncapturable = add_preprocessing(model, lambda x: x[x >= 0].view_as(x))
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert attack(uncapturable, digits[:1], 3, steps=60)
    assert cuda.events == ["clear", "capture", "clear"]
