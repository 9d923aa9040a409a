"""Recording activations, and the relative changes that are computed from them."""

import threading
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d, relu

from cw_core import attack
from cw_core.engine.preemption import preemption_hook
from cw_core.experiments.inside_network import recording
from cw_core.experiments.inside_network.feature_maps import arrange_as_maps
from cw_core.experiments.inside_network.propagation import measure_propagation
from cw_core.experiments.inside_network.recording import ActivationRecorder
from cw_core.report.views.inside_network import depth
from cw_core.report.views.inside_network.layer import build_layer_frames, describe_layer

IMAGE_SHAPE = (1, 8, 8)
IMAGE = torch.randint(256, (1, *IMAGE_SHAPE), generator=torch.Generator().manual_seed(0)) / 255


@pytest.fixture(autouse=True)
def _seed_weights():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def build_network():
    return nn.Sequential(
        nn.Conv2d(1, 6, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(216, 12), nn.ReLU(),
        nn.Linear(12, 3),
    ).eval()  # fmt: skip


@pytest.fixture(scope="module")
def base_result():
    return attack(nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), IMAGE, steps=1)


@pytest.fixture
def result(base_result):
    """Return a result whose x′ has an inverted top-left quarter, which suits any model."""
    adversarial = IMAGE.clone()
    adversarial[..., :4, :4] = 1 - adversarial[..., :4, :4]
    return replace(base_result, adversarial=adversarial)


def count_hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@torch.no_grad()
def test_changes_and_maps_match_a_direct_computation(result):
    model = build_network()
    propagation = measure_propagation(model, result)
    assert [layer.kind for layer in propagation.layers] == [
        "Conv2d", "ReLU", "Linear", "ReLU", "logits",
    ]  # fmt: skip
    for index, alpha in enumerate(propagation.alphas):
        image = IMAGE + alpha * result.delta
        expected = [
            float((model[:end](image) - model[:end](IMAGE)).norm() / model[:end](IMAGE).norm())
            for end in (0, 1, 2, 4, 5, 6)
        ]
        assert propagation.changes[index].tolist() == pytest.approx(expected, abs=1e-5)
    response, maps = propagation.responses[0], model[0](result.adversarial)[0]
    ranking = (maps - model[0](IMAGE)[0]).flatten(1).norm(dim=1).argsort(descending=True)
    assert response.indices == ranking[:5].tolist()
    assert response.values[-1].allclose(maps[ranking[:5]]) and response.values.min() < 0
    assert "12 units and no spatial map" in describe_layer(propagation.responses[2])
    assert propagation.noise_changes[-1, 0].isclose(propagation.changes[-1, 0], rtol=0.01)


class SharedLayerNetwork(nn.Module):
    """Calls one convolution twice, and a module that returns a tuple."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 1, 3, padding=1)
        self.recurrent = nn.GRU(8, 4, batch_first=True)
        self.head = nn.Linear(32, 3)

    def forward(self, images):
        features = self.convolution(self.convolution(images))
        return self.head(self.recurrent(features[:, 0])[0].flatten(1))


@torch.no_grad()
def test_each_call_of_a_module_is_a_layer(result):
    model = SharedLayerNetwork()
    first, second, recurrent, _ = measure_propagation(model, result).responses
    assert first.values[0].allclose(model.convolution(IMAGE)[0])
    assert second.values[0].allclose(model.convolution(model.convolution(IMAGE))[0])
    assert recurrent.shape == (32,)


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Conv2d(1, 1, 1)

    def forward(self, images):
        return images + self.branch(images)


@pytest.mark.parametrize(
    ("block_count", "block_kinds"), [(2, ["Conv2d", "ResidualBlock"]), (16, ["ResidualBlock"])]
)
def test_blocks_stay_whole_in_a_deep_network(block_count, block_kinds):
    blocks = nn.Sequential(*(ResidualBlock() for _ in range(block_count)))
    model = nn.Sequential(blocks, nn.Flatten(), nn.Linear(64, 3))
    kinds = [layer.kind for layer in ActivationRecorder(model, IMAGE_SHAPE).layers]
    assert kinds == [*block_kinds * block_count, "logits"]


def test_layer_count_is_bounded():
    model = nn.Sequential(*(nn.Conv2d(1, 1, 1) for _ in range(60)), nn.Flatten())
    recorder = ActivationRecorder(model, IMAGE_SHAPE)
    assert len(recorder.record_activations(IMAGE)) == recording.MAX_LAYER_COUNT + 1


@pytest.mark.slow  # importing transformers takes seconds
def test_vit_tokens_are_drawn_at_their_patches(result):
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        hidden_size=8, num_hidden_layers=8, num_attention_heads=2, intermediate_size=8,
        image_size=8, patch_size=4, num_channels=1, num_labels=3,
    )  # fmt: skip
    embeddings, *others = measure_propagation(ViTForImageClassification(config), result).responses
    assert embeddings.is_token_grid and embeddings.shape == (8, 2, 2)
    is_changed = (embeddings.values[-1] != embeddings.values[0]).any(0)
    assert is_changed.tolist() == [[True, False], [False, False]]
    assert sum(response.layer.kind == "ViTLayer" for response in others) == 8


@pytest.mark.parametrize(
    ("shape", "expected_shape"),
    [
        ((1, 6, 4, 8), (6, 4, 8)),
        ((1, 4, 8, 6), (6, 4, 8)),
        ((1, 33, 6), (6, 4, 8)),
        ((33, 1, 6), (6, 4, 8)),
        ((1, 20, 6), None),
        ((1, 6, 1, 1), None),
        ((4, 32, 6), None),
    ],
)
def test_spatial_layout_is_read_from_the_shape(shape, expected_shape):
    maps = arrange_as_maps(torch.zeros(shape), (16, 32))
    assert (None if maps is None else maps.shape) == expected_shape


class FunctionalNetwork(nn.Module):
    """Computes `network` without calling its modules."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        convolution, _, _, hidden, _, head = self.network
        features = relu(conv2d(images, convolution.weight, convolution.bias)).flatten(1)
        return relu(features @ hidden.weight.T + hidden.bias) @ head.weight.T + head.bias


def trace_model(model):
    with warnings.catch_warnings(action="ignore"):  # TorchScript has no public constructor any more
        return torch.jit._trace.trace(model, IMAGE)


@pytest.mark.parametrize(
    "convert",
    [
        FunctionalNetwork,
        trace_model,
        pytest.param(
            lambda m: nn.Sequential(torch.compile(m, backend="eager")), marks=pytest.mark.slow
        ),
        pytest.param(lambda m: torch.export.export(m, (IMAGE,)).module(), marks=pytest.mark.slow),
    ],
)
def test_model_without_hookable_modules_shows_its_operations(result, convert):
    model = build_network()
    expected, actual = (measure_propagation(each, result) for each in (model, convert(model)))
    assert [layer.kind for layer in actual.layers[:2]] == ["convolution", "linear map"]
    assert actual.changes[:, [1, -1]].allclose(expected.changes[:, [1, -1]], atol=1e-5)
    assert "forward hooks" in depth.describe_limitations(actual)[0]


class BranchingNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.optional, self.network = nn.Tanh(), build_network()

    def forward(self, images):
        is_original = torch.equal(images, IMAGE)
        return self.network(images if is_original else self.optional(images))


def test_layer_that_does_not_always_run_is_reported(result):
    propagation = measure_propagation(BranchingNetwork(), result)
    assert "Tanh" not in [layer.kind for layer in propagation.layers]
    assert "omits 1 layer " in depth.describe_limitations(propagation)[0]


def test_stochastic_model_draws_the_same_numbers_at_each_point(result):
    model = nn.Sequential(nn.Dropout(), build_network()).eval()
    model[0].train()
    rng_state = torch.get_rng_state()
    assert not measure_propagation(model, result).changes[0].any()
    assert torch.equal(rng_state, torch.get_rng_state())


def test_another_threads_pass_is_neither_recorded_nor_changed():
    model = build_network()
    recorder, other_image, other_outputs = ActivationRecorder(model, IMAGE_SHAPE), 1 - IMAGE, []
    expected_activations, expected_output = recorder.record_activations(IMAGE), model(other_image)

    def run_other_thread(*_):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=lambda: other_outputs.append(model(other_image)))
            thread.start()
            thread.join()

    model[3].register_forward_pre_hook(run_other_thread)
    torch.testing.assert_close(recorder.record_activations(IMAGE), expected_activations)
    torch.testing.assert_close(other_outputs, [expected_output])


def test_model_is_unchanged_at_each_preemption_point(result):
    model = nn.Sequential(nn.BatchNorm2d(1), build_network()).train()
    states = []

    def record_state():
        states.append((count_hooks(model), model[0].training, int(model[0].num_batches_tracked)))

    with preemption_hook(record_state):
        measure_propagation(model, result)
    record_state()
    assert len(states) > 40 and set(states) == {(0, True, 0)}


@pytest.mark.parametrize(
    ("input_change", "logit_change", "noise_change", "expected"),
    [
        (0.03, 0.7, 0.03, "amplifies δ, but not random noise"),
        (0.03, 0.7, 0.2, "amplifies δ more than it amplifies random noise"),
        (0.03, 0.7, 0.6, "a similar effect"),
        (0.03, 0.1, 0.6, "random noise has a larger effect"),
        (0.5, 0.4, 0.1, "does not amplify δ"),
        (float("nan"), 0.4, 0.1, "δ has a larger effect than random noise. δ changes the logits"),
    ],
)
def test_summary_follows_the_measurements(
    result, input_change, logit_change, noise_change, expected
):
    propagation = replace(
        measure_propagation(nn.Flatten(), replace(result, logits=IMAGE.flatten(1))),
        changes=torch.tensor([[input_change, logit_change]]),
        noise_changes=torch.tensor([[input_change, noise_change]]),
    )
    assert expected in depth.describe_propagation(propagation)


def test_difference_is_blank_at_x_and_saturated_at_x_prime(result):
    frames = build_layer_frames(measure_propagation(build_network(), result), 0, "abc")
    first, last = (frame.images[-1].image for frame in (frames[0], frames[-1]))
    assert (first[0] == first[1]).all() and (last[0] - last[1]).abs().max() > 0.29
    assert torch.equal(frames[0].images[1].image, frames[0].images[3].image)
