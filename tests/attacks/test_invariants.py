"""The invariants of every result, including those that other attack libraries have violated."""

import copy
import io
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from cw_core import Paper, attack
from cw_core.data.images import convert_to_pixels, encode_png
from cw_core.engine.search.trace import MAX_FRAME_COUNT

each_norm = pytest.mark.parametrize("norm", ["l2", "l0", "linf"])


class Affine(nn.Module):
    def __init__(self, scale, shift):
        super().__init__()
        self.scale, self.shift = scale, shift

    def forward(self, logits):
        return logits * self.scale + self.shift


def compute_margins(logits, targets):
    other_logits = logits.scatter(1, targets[:, None], -math.inf)
    return logits.gather(1, targets[:, None])[:, 0] - other_logits.amax(1)


@each_norm
@pytest.mark.parametrize("name", ["mnist", "mnist-distilled-100"])
def test_saved_png_reproduces_the_result(load_cached_model, digits, targets, name, norm):
    model, x, t = load_cached_model(name), digits[:4], targets[:4]
    result = attack(model, x, t, norm, kappa=[0, 0, 2, 8])
    png_images = [
        Image.open(io.BytesIO(encode_png(convert_to_pixels(image)))) for image in result.adversarial
    ]
    reloaded = torch.from_numpy(np.stack(png_images))[:, None] / 255
    assert result.success.all()
    assert torch.equal(reloaded, result.adversarial)
    margins = compute_margins(torch.cat([model(image[None]) for image in reloaded]).detach(), t)
    assert (margins > torch.tensor([0, 0, 2, 8])).all()
    assert torch.allclose(margins, result.margin, atol=0.01)
    order = {"l2": 2, "l0": 0, "linf": math.inf}[norm]
    assert torch.allclose(result.distance, (reloaded - x).flatten(1).norm(order, dim=1))


@each_norm
@pytest.mark.parametrize(("scale", "shift"), [(1, -200), (0.1, 0), (100, 0)])
@pytest.mark.slow
def test_distance_is_invariant_to_logit_scale_and_shift(mnist, digits, targets, norm, scale, shift):
    expected = attack(mnist, digits[:8], targets[:8], norm)
    actual = attack(nn.Sequential(mnist, Affine(scale, shift)), digits[:8], targets[:8], norm)
    assert float(actual.distance.mean()) == pytest.approx(float(expected.distance.mean()), rel=0.15)


def test_paper_solver_supports_negative_logits(mnist, digits):
    model = nn.Sequential(mnist, Affine(1, -200))
    assert attack(model, digits[:1], 3, c=2).distance < 2.5


@each_norm
@pytest.mark.parametrize("c", [None, 20])
@pytest.mark.slow
def test_pixels_at_exactly_0_and_1_can_move(mnist, norm, c):
    black_and_white = torch.stack([torch.zeros(1, 28, 28), torch.ones(1, 28, 28)])
    result = attack(mnist, black_and_white, 4, norm, c=c)
    assert mnist(result.adversarial).argmax(1).tolist() == [4, 4]


def test_model_in_training_mode_is_attacked_in_eval_mode_and_not_modified(mnist, digits):
    model = copy.deepcopy(mnist).double().train()
    initial_state = copy.deepcopy(model.state_dict())
    assert torch.equal(
        attack(model, digits[:1], 3).adversarial, attack(mnist, digits[:1], 3).adversarial
    )
    assert all(module.training for module in model.modules())
    for weight in model.parameters():
        assert weight.requires_grad and weight.grad is None
        assert weight.dtype == torch.float64 and weight.is_contiguous()
    for name, weight in model.state_dict().items():
        assert torch.equal(initial_state[name], weight)


def test_weight_update_invalidates_the_cached_model(mnist, digits):
    model = copy.deepcopy(mnist)
    assert attack(model, digits[:1], 3).distance > 0
    model[1][-1].bias.data[3] += 1000
    assert attack(model, digits[:1], 3).distance == 0


@each_norm
def test_margin_below_kappa_fails_and_returns_the_best_iterate(mnist, digits, norm):
    result = attack(mnist, digits[:1], 3, norm, kappa=1e4, steps=40)
    assert not result.success and result.distance.isnan()
    assert 0 < result.margin < 1e4
    assert mnist(result.adversarial).argmax() == 3  # neither the original nor a grey image


def test_quantization_repair_is_not_applied_to_a_failed_descent(mnist, digits):
    assert not attack(mnist, digits[:1], 3, c=0.01).success


@each_norm
def test_already_adversarial_image_is_unchanged(mnist, digits, norm):
    result = attack(mnist, digits[:2], 7, norm)
    assert torch.equal(result.adversarial[0], digits[0])
    assert result.distance[0] == 0 < result.distance[1]


def test_untargeted_margin_exceeds_kappa(mnist, digits):
    logits = mnist(attack(mnist, digits[:1], None, kappa=5).adversarial)[0]
    assert logits.max() - logits[7] > 5


def test_result_is_the_best_iterate_and_trace_is_bounded(mnist, digits):
    result = attack(mnist, digits[:1], 3, steps=500)
    trace = result.trace[0]
    assert trace.steps == 500 and len(trace.step) <= MAX_FRAME_COUNT
    assert result.distance <= trace.distance[trace.margin > 0.01].min()


def test_input_is_quantized_before_the_attack(mnist, digits):
    unquantized = (digits[:1] + 0.001).clamp(0, 1)
    assert torch.equal(
        attack(mnist, unquantized, 3).adversarial, attack(mnist, digits[:1], 3).adversarial
    )


@each_norm
def test_result_is_independent_of_other_images_in_the_batch(mnist, digits, norm):
    easy_batch = attack(mnist, digits[[0, 1]], 3, norm, kappa=0, steps=60)
    hard_batch = attack(mnist, digits[[0, 2]], 3, norm, kappa=[0, 1e4], steps=60)
    assert torch.equal(easy_batch.adversarial[0], hard_batch.adversarial[0])


def test_threads_and_no_grad_give_the_same_result(mnist, digits):
    def run_attack(context):
        with context():
            return attack(mnist, digits[:1], 3, steps=30).adversarial

    with ThreadPoolExecutor(4) as pool:
        contexts = [torch.enable_grad, torch.no_grad, torch.inference_mode] * 2
        expected, *others = pool.map(run_attack, contexts)
    assert all(torch.equal(expected, other) for other in others)


def test_exception_in_on_step_stops_the_attack(mnist, digits):
    def raise_interrupt(progress):
        raise KeyboardInterrupt(progress.step)

    with pytest.raises(KeyboardInterrupt, match=r"^10$"):
        attack(mnist, digits[:1], 3, solver="paper", on_step=raise_interrupt)


def test_paper_restarts_do_not_increase_the_distance(mnist, digits):
    single_run, with_restarts = (
        attack(mnist, digits[:1], 3, solver=Paper(100, 0.1, first_c=1, searches=2, restarts=n))
        for n in (0, 2)
    )
    assert with_restarts.distance <= single_run.distance * 1.005
    assert with_restarts.trace[0].steps > single_run.trace[0].steps


def test_paper_l0_freezes_lowest_scores_until_a_round_fails(mnist, digits):
    result = attack(mnist, digits[:1], 3, "l0", c=10)
    rounds = result.trace[0].rounds
    assert [l0_round.success for l0_round in rounds] == [True] * (len(rounds) - 1) + [False]
    for previous, current in itertools.pairwise(rounds):
        frozen = previous.allowed & ~current.allowed
        assert not (current.allowed & ~previous.allowed).any()
        assert previous.score[frozen].max() <= previous.score[current.allowed].min()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"images": torch.full((1, 1, 28, 28), 2.0)}, r"\[0, 1\]"),
        ({"images": torch.full((1, 1, 28, 28), math.nan)}, "finite"),
        ({"images": torch.zeros(1, 28, 28)}, "N×C×H×W"),
        ({"images": torch.zeros(1, 3, 32, 32)}, "shape"),
        ({"targets": 10}, "targets must be class indices from 0 to 9, got 10"),
        ({"targets": [1, 2]}, "one for each"),
        ({"kappa": -1}, "kappa"),
        ({"c": 0}, "c must be finite and > 0"),
        ({"norm": "l1"}, "norm"),
        ({"solver": "best"}, "solver"),
        ({"steps": 0}, "steps"),
    ],
)
def test_invalid_argument_error_names_the_cause(mnist, digits, overrides, message):
    with pytest.raises(ValueError, match=message):
        attack(mnist, **{"images": digits[:1], "targets": 3} | overrides)
