"""Non-differentiable or singular operations in a model's forward pass do not stop the attack."""

import pytest
import torch

from cw_core import attack
from cw_core.engine.task import prepare_task
from tests.engine.conftest import add_preprocessing, predict_classes


def threshold_by_assignment(images):
    binary = torch.zeros_like(images)
    binary[images > 0.5] = 1
    return binary


def threshold_in_place(images):
    images[images > 0.5] = 1
    images[images <= 0.5] = 0
    return images


LEVELS = torch.arange(8).view(8, 1, 1) / 8
FLAT_CAUSE = "is zero on many pixels"
NON_DIFFERENTIABLE_OPS = {  # each with the cause that the diagnosis reports
    "round": (lambda x: (x * 7).round() / 7, "rounding"),
    "floor in place": (lambda x: x.mul(8).floor_().div_(8), "rounding"),
    "floor, then clamp": (lambda x: (x * 8).floor().clamp(0, 7) / 8, FLAT_CAUSE),
    "//": (lambda x: x * 255 // 32 / 7, "rounding"),
    "%": (lambda x: x - x % 0.125, "rounding"),
    "sign": (lambda x: (torch.sign(x - 0.5) + 1) / 2, "sign"),
    "byte": (lambda x: (x * 15).byte().float() / 15, "a cast to integers"),
    "shift": (lambda x: ((x * 255).to(torch.uint8) >> 5 << 5) / 224, "a cast to integers"),
    "&": (lambda x: ((x * 255).int() & 224) / 224, "a cast to integers"),
    ">": (lambda x: (x > 0.5).float(), "a threshold"),
    "where": (lambda x: torch.where(x > 0.5, 1.0, 0.0), "a threshold"),
    "masked assignment": (threshold_by_assignment, "a threshold"),
    "masked assignment in place": (threshold_in_place, "a threshold"),
    "gate": (lambda x: x * (x > 0.3), "a threshold"),
    "masked_fill": (lambda x: x.masked_fill(x < 0.3, 0), "a threshold"),
    "thermometer": (lambda x: (x > LEVELS.to(x)).float().mean(1, keepdim=True), "a threshold"),
    "contrast": (lambda x: ((x - 0.3) / 0.4).clamp(0, 1), FLAT_CAUSE),
    "contrast in place": (lambda x: x.mul_(18).sub_(6).clamp_(0, 6).div_(6), FLAT_CAUSE),
    "steep sigmoids": (
        lambda x: (300 * (x[..., None] - LEVELS.flatten().to(x))).sigmoid().mean(-1),
        FLAT_CAUSE,
    ),
    "look-up table": (
        lambda x: torch.linspace(0, 1, 256).to(x)[(x * 255).long()],
        "is zero",
    ),
    "palette": (lambda x: (x - LEVELS.to(x)).abs().argmin(1, keepdim=True) / 8, "is zero"),
    "no_grad": (torch.no_grad()(lambda x: (x * 7).round() / 7), "is zero"),
    "detach": (lambda x: x.detach() * 0.9, "is zero"),
}


@pytest.mark.parametrize("op_name", NON_DIFFERENTIABLE_OPS)
def test_bpda_keeps_the_logits_and_passes_the_gradient(mnist, digits, op_name):
    """The gradient must align with that of the bare network at the preprocessed image."""
    function, expected_cause = NON_DIFFERENTIABLE_OPS[op_name]
    x = (digits[:2] * 200 + 10).round() / 255
    task = prepare_task(add_preprocessing(mnist, function), x, 3)
    logits, gradient = task.network.compute_logits_and_gradient(task.problem, task.problem.x)

    preprocessed = function(x.clone()).requires_grad_()
    expected_logits = mnist(preprocessed)
    max_other_logit = expected_logits.index_fill(1, torch.tensor([3]), -torch.inf).amax(1)
    loss = (max_other_logit - expected_logits[:, 3]).sum()
    (expected_gradient,) = torch.autograd.grad(loss, preprocessed)
    assert torch.allclose(logits.cpu(), expected_logits, atol=1e-3)
    # On a constant background, rounding error decides the ties in max-pooling.
    assert torch.cosine_similarity(gradient.cpu(), expected_gradient.flatten(1)).min() > 0.9
    (obstacle,) = (
        obstacle for obstacle in task.obstacles if obstacle.kind in ("steps", "surrogate")
    )
    assert obstacle.cause.endswith(expected_cause)


@pytest.mark.parametrize(("op_name", "norm"), [("round", "linf"), (">", "l2"), ("contrast", "l0")])
def test_gradient_masking_stops_only_the_naive_attack(mnist, digits, op_name, norm):
    model = add_preprocessing(mnist, NON_DIFFERENTIABLE_OPS[op_name][0])
    result = attack(model, digits[:2], 3, norm, steps=100)
    assert result and predict_classes(model, result.adversarial) == [3, 3]
    if op_name != "contrast":
        naive_result = attack(model, digits[:2], 3, norm, steps=30, adaptive=False)
        assert not naive_result.success.any() and "did nothing" in str(naive_result.obstacles[0])


SINGULAR_FUNCTIONS = {
    "sqrt": torch.sqrt,
    "gamma": lambda x: x ** (1 / 2.2),
    "sRGB": lambda x: torch.where(x < 0.003, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055),
    "edges": lambda x: x + 0.1 * ((x - x.roll(1, 2)) ** 2 + (x - x.roll(1, 3)) ** 2).sqrt(),
}


@pytest.mark.parametrize("function_name", SINGULAR_FUNCTIONS)
def test_infinite_gradient_does_not_stop_the_attack(mnist, digits, function_name):
    model = add_preprocessing(mnist, SINGULAR_FUNCTIONS[function_name])
    result = attack(model, digits[:2], [3, 8], steps=40)
    assert result and predict_classes(model, result.adversarial) == [3, 8]
    if function_name != "edges":
        assert "singular gradient" in [obstacle.kind for obstacle in result.obstacles]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x + ((x * 7).round() / 7 - x).detach(), id="straight-through"),
        pytest.param(lambda x: x / max(1, x.detach().cpu().numpy().max()), id="NumPy scalar"),
        pytest.param(lambda x: x.double().to(x), id="cast between floats"),
    ],
)
def test_valid_gradient_reports_no_obstacle(mnist, digits, function):
    assert not prepare_task(add_preprocessing(mnist, function), digits[:1]).obstacles


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: torch.from_numpy(x.numpy().round(1)), id="NumPy"),
        pytest.param(lambda x: x.new_tensor(x.detach().cpu().numpy().round(1)), id="new_tensor"),
        pytest.param(lambda x: 1 - torch.linspace(1, 0, 256).to(x)[(x * 255).long()], id="table"),
    ],
)
def test_missing_gradient_is_replaced_by_a_surrogate(mnist, digits, function):
    model = add_preprocessing(mnist, function)
    result, expected = (attack(each, digits[:1], 3, steps=60) for each in (model, mnist))
    assert predict_classes(model, result.adversarial) == [3]
    assert result.distance <= 1.15 * expected.distance and result.obstacles[0].kind == "surrogate"


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.slow
def test_exported_rounding_is_recognised(mnist, digits):
    model = add_preprocessing(mnist, NON_DIFFERENTIABLE_OPS["round"][0])
    exported = torch.export.export(model, (digits[:1],)).module()
    result = attack(exported, digits[:1], 3, steps=40)
    assert result and result.obstacles[0].cause.endswith("rounding")
