"""Stochastic models are detected, and attacked with EOT."""

import random

import numpy as np
import pytest
import torch

from cw_core import attack, size_policy
from cw_core.engine.task import prepare_task
from tests.engine.conftest import WrappedModel, add_preprocessing, predict_classes

RANDOM_TRANSFORMS = {
    "torch": lambda x: x + 0.2 * torch.randn_like(x),
    "NumPy": lambda x: x + x.new_tensor(np.random.normal(0, 0.2, x.shape)),
    "Python, once per batch": lambda x: x.roll(random.randint(-1, 1), 3),
}


def sample_global_generators():
    return float(torch.rand(1)), np.random.rand(), random.random()


def seed_global_generators():
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(5)


@pytest.mark.parametrize("transform", ["torch", "Python, once per batch"])
def test_success_holds_on_90_percent_of_new_samples(mnist, digits, transform):
    model = add_preprocessing(mnist, RANDOM_TRANSFORMS[transform])
    seed_global_generators()
    result = attack(model, digits[:1], 3, steps=30)
    successes = [predict_classes(model, result.adversarial) == [3] for _ in range(200)]
    assert result and np.mean(successes) >= 0.9
    assert [obstacle.kind for obstacle in result.obstacles] == ["randomness"]


def test_seed_determines_the_result_and_global_generators_are_unchanged(mnist, digits, monkeypatch):
    for name, sample_count in {
        "EOT_GRADIENT_SAMPLE_COUNT": 2,
        "EOT_CONFIRMATION_SAMPLE_COUNT": 10,
        "EOT_VERIFICATION_SAMPLE_COUNT": 50,
    }.items():
        monkeypatch.setattr(size_policy, name, size_policy.BySize(*[sample_count] * 3))
    model = add_preprocessing(
        mnist, lambda x: sum(transform(x) for transform in RANDOM_TRANSFORMS.values()) / 3
    )
    seed_global_generators()
    expected_samples = sample_global_generators()
    seed_global_generators()
    adversarial = attack(model, digits[:1], steps=10, seed=1).adversarial
    assert sample_global_generators() == expected_samples
    assert torch.equal(attack(model, digits[:1], steps=10, seed=1).adversarial, adversarial)
    assert not torch.equal(attack(model, digits[:1], steps=10, seed=2).adversarial, adversarial)


def test_generator_owned_by_the_model_is_detected(mnist, digits):
    def forward(model, images):
        noise = model.generator.normal(0, 0.2, images.shape)
        return model.network(images + images.new_tensor(noise))

    model = WrappedModel(mnist, forward, generator=np.random.default_rng(0))
    obstacles = prepare_task(model, digits[:1]).obstacles
    assert [obstacle.kind for obstacle in obstacles] == ["randomness"]


def test_unused_random_numbers_do_not_make_a_model_stochastic(mnist, digits):
    model = add_preprocessing(mnist, lambda x: x + 0 * torch.rand_like(x))
    rng_state = torch.get_rng_state()
    result = attack(model, digits[:1], 3, steps=30)
    assert result and not result.obstacles and torch.equal(torch.get_rng_state(), rng_state)
