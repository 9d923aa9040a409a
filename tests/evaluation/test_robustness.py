"""A linear classifier has a closed-form distance from each image to every decision boundary."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cw_core import InputError, attack, robustness
from cw_core.evaluation.accuracy import concatenate_robustness, create_robustness


@pytest.fixture(scope="module")
def linear_problem():
    """Return a model, mid-grey images that leave the box inactive, and its predictions."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 5))
        images = torch.randint(100, 156, (30, 1, 8, 8)) / 255
    return model.requires_grad_(False), images, model(images).argmax(1)


def compute_exact_distances(model, images, labels, dual_norm):
    logits, weights = model(images), model[1].weight
    margins = logits.gather(1, labels[:, None]) - logits
    gradient_norms = (weights[labels, None] - weights).norm(dual_norm, dim=2)
    return (margins / gradient_norms).nan_to_num(math.inf).amin(1)


def create_result(distances, failed_checks):
    distance = torch.tensor(distances)
    images = distance.view(-1, 1, 1, 1)
    return create_robustness(distance[:, None], images, failed_checks, "linf", quantize=False)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_real_valued_distances_equal_the_closed_form(linear_problem, norm):
    model, images, _ = linear_problem
    images = images + 0.3 / 255  # off the 8-bit grid
    labels = model(images).argmax(1)
    result = robustness(model, images, labels, norm)
    expected = compute_exact_distances(model, images, labels, 1 if norm == "linf" else 2)
    assert (result.distance >= expected).all() and not result.obstacles
    assert result.distance == pytest.approx(expected, rel=0.005, abs=2e-4)
    delta = (result.adversarial - images).flatten(1)
    assert delta.norm(math.inf if norm == "linf" else 2, 1) == pytest.approx(result.distance)
    assert (model(result.adversarial).argmax(1) != labels).all()


def test_l0_counts_every_pixel_that_differs_from_an_image_off_the_grid(linear_problem):
    model, images, _ = linear_problem
    images = images[:4] + 0.3 / 255
    result = robustness(model, images, model(images).argmax(1), "l0")
    assert (result.adversarial != images).sum((1, 2, 3)).tolist() == result.distance.tolist()


def test_data_loader_and_arrays_give_the_result_of_tensors(linear_problem):
    model, images, labels = linear_problem[0], *(part[:5] for part in linear_problem[1:])
    expected = robustness(model, images, labels, adaptive=False)
    dataset = TensorDataset(images, labels)
    for arguments in [
        (dataset,),
        (DataLoader(dataset, batch_size=2),),
        ((255 * images).round().byte().numpy(), labels[:, None].numpy()),
        (images.double().numpy(), np.eye(5)[labels]),
    ]:
        actual = robustness(model, *arguments, adaptive=False)
        assert actual.distance == pytest.approx(expected.distance, rel=1e-3)
        assert actual.adversarial.allclose(expected.adversarial, atol=1e-3)


def test_rejection_is_no_success(linear_problem):
    model, images, predictions = linear_problem
    reject_class = int(model(images).topk(2).indices[:, 1].mode().values)
    images, labels = (part[predictions != reject_class] for part in (images, predictions))
    with_rejection = robustness(model, images, labels, "l2", reject_class=reject_class)
    result = attack(model, images, reject_class=reject_class)
    for adversarial in (with_rejection.adversarial, result.adversarial):
        predicted = model(adversarial).argmax(1)
        assert ((predicted != labels) & (predicted != reject_class)).all()
    assert with_rejection.distance.mean() > robustness(model, images, labels, "l2").distance.mean()
    with pytest.raises(InputError, match="targets must not contain reject_class"):
        attack(model, images, reject_class, reject_class=reject_class)


def test_untargeted_attack_does_not_correct_a_misclassified_image(linear_problem):
    model, images, _ = linear_problem
    runner_up = model(images).topk(2).indices[:, 1]
    assert torch.equal(attack(model, images, labels=runner_up).adversarial, images)


def test_frequent_failed_checks_cast_doubt_on_the_whole_run():
    passed, failed = create_result([0.2] * 17 + [0], [""] * 18), create_result([0.2], ["audit"])
    assert concatenate_robustness([passed, failed]).accuracy(0.1) == 18 / 19
    no_gradient = create_result([0.2], ["gradient"])
    assert concatenate_robustness([passed, no_gradient]).accuracy(0.1) == 17 / 19
    result = concatenate_robustness([passed, failed, failed, failed])
    assert result.broken.sum() == 20 and (result.accuracy(0), result.accuracy(0.1)) == (20 / 21, 0)
    (obstacle,) = result.obstacles
    assert "3 failed the gradient-free audit" in str(obstacle) and "whole run" in str(obstacle)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_quantized_distances_are_minimal_over_all_classes(linear_problem, norm):
    model, _, labels = linear_problem
    result = robustness(*linear_problem, norm=norm, quantize=True)
    expected = compute_exact_distances(*linear_problem, dual_norm=1 if norm == "linf" else 2)
    if norm == "linf":
        assert (255 * result.distance).round().tolist() == (255 * expected).ceil().tolist()
    else:
        excess = result.distance - expected  # the quantisation error is largest for a small δ
        assert excess.min() >= 0 and excess.max() < 0.005 and excess[expected > 0.1].max() < 0.001
    assert (model(result.adversarial).argmax(1) != labels).all()
    assert not result.broken.any()


def test_misclassified_image_is_not_robust_and_not_perturbed(linear_problem):
    model, images, predictions = linear_problem
    labels = torch.cat([(predictions[:10] + 1) % 5, predictions[10:]])
    result = robustness(model, images, labels)
    assert not result.distance[:10].any() and torch.equal(result.adversarial[:10], images[:10])
    assert result.accuracy(0) == result.accuracy(np.float64(0)) == pytest.approx(20 / 30)

    eps = float(result.distance[10:].quantile(0.5, interpolation="midpoint"))
    robust_count = int((compute_exact_distances(model, images, predictions, 1)[10:] > eps).sum())
    assert result.accuracy(eps) == pytest.approx(robust_count / 30)
    expected = binomtest(robust_count, 30).proportion_ci(method="wilson")
    assert result.interval(eps) == pytest.approx((expected.low, expected.high))


def test_failure_at_every_distance_is_reported_as_a_broken_attack(linear_problem):
    model, images, _ = linear_problem
    constant_model = nn.Sequential(nn.Flatten(), nn.Linear(64, 5))
    constant_model[1].weight.data = model[1].weight
    constant_model[1].bias.data = torch.tensor([99.0, 0, 0, 0, 0])
    result = robustness(constant_model, images[:2], [0, 0])
    assert result.distance.isinf().all() and result.broken.all()
    assert (result.accuracy(0), result.accuracy(0.1)) == (1, 0)
    assert "unbounded-attack check" in result.obstacles[-1].cause


def test_accuracy_curve_covers_all_concatenated_parts():
    parts = [create_result([0, 0.1, 0.3], [""] * 3)] * 5 + [
        create_result([math.inf], ["unbounded"])
    ]
    result = concatenate_robustness(parts)
    assert torch.equal(result.adversarial.flatten(), result.distance)
    curve = result.compute_accuracy_curve([0, 0.05, 0.1, 0.3])
    assert curve.accuracy == [11 / 16, 10 / 16, 5 / 16, 0]
    # At ε = 0.1, five images are robust, and the upper bound also counts the broken attack.
    lower, upper = (binomtest(count, 16).proportion_ci(method="wilson") for count in (5, 6))
    assert (curve.lower[2], curve.upper[2]) == pytest.approx((lower.low, upper.high))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_known_epsilons_give_the_closed_form_accuracy_in_fewer_passes(linear_problem, norm):
    model, images, labels = linear_problem
    expected = compute_exact_distances(model, images, labels, 1 if norm == "linf" else 2)
    ordered = expected.sort().values
    epsilons = [float(ordered[index : index + 2].mean()) for index in (9, 19)]
    image_counts = []

    def count_images(module, inputs):
        image_counts[-1] += len(inputs[0])

    counted = nn.Sequential(model)
    counted.register_forward_pre_hook(count_images)
    for eps in (None, epsilons):
        image_counts.append(0)
        result = robustness(counted, images, labels, norm, eps=eps)
    assert [result.accuracy(eps) for eps in (0, *epsilons)] == [1, 20 / 30, 10 / 30]
    assert image_counts[1] < image_counts[0] / 2 and not result.obstacles
    for refused in (result.accuracy, result.interval):
        with pytest.raises(InputError, match="eps must be one of 0, "):
            refused(1.01 * epsilons[0])


@pytest.mark.parametrize("eps", [-1, math.nan, "8/255", [], [0.1, None]])
def test_invalid_eps_is_refused(linear_problem, eps):
    with pytest.raises(InputError, match="eps must"):
        robustness(*linear_problem, eps=eps)


def test_failed_checks_are_judged_among_the_images_that_could_count_as_robust():
    distance = torch.tensor([0.05] * 95 + [0.5] * 5)[:, None]

    def count_broken(failed_checks):
        failed_checks = [""] * (100 - len(failed_checks)) + failed_checks
        result = create_robustness(distance, distance, failed_checks, "linf", False, eps=(0.1,))
        return int(result.broken.sum())

    assert [count_broken(names) for names in (["gradient"], ["audit"] * 2)] == [5, 0]
