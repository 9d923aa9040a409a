"""An attack neither rewinds the process's generators nor depends on other threads' draws."""

import random
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from cw_core import attack, defend
from tests.engine.conftest import add_preprocessing, predict_classes


@contextmanager
def draw_in_background(draw):
    """Yield the list to which another thread keeps appending `draw()`."""
    values, stop = [], threading.Event()

    def append_values():
        while not stop.wait(3e-4):
            values.append(draw())

    thread = threading.Thread(target=append_values)
    thread.start()
    try:
        yield values
    finally:
        stop.set()
        thread.join()


DRAW_FUNCTIONS = {
    "python": random.random,
    "numpy": np.random.random,
    "torch": lambda: torch.rand((), dtype=torch.float64).item(),
}


@pytest.mark.parametrize("generator", DRAW_FUNCTIONS)
@pytest.mark.parametrize("defences", [(), ("noise:0.1",)])
def test_other_threads_and_the_attack_are_independent(mnist, digits, generator, defences):
    model = defend(mnist, *defences)
    expected = attack(model, digits[:1], steps=4)
    with draw_in_background(DRAW_FUNCTIONS[generator]) as values:
        result = attack(model, digits[:1], steps=4)
    assert len(set(values)) == len(values) > 10
    assert torch.equal(result.adversarial, expected.adversarial)


@pytest.mark.parametrize("caller_seed", [0, 7])
def test_model_that_seeds_torch_itself_is_deterministic(mnist, digits, caller_seed):
    def add_secret_noise(images):
        torch.manual_seed(7)
        return images + 0.2 * torch.randn(images.shape[1:]).to(images)

    model = add_preprocessing(mnist, add_secret_noise)
    torch.manual_seed(caller_seed)
    state = torch.get_rng_state()
    result = attack(model, digits[:2], 3, steps=40)
    assert torch.equal(torch.get_rng_state(), state) and not result.obstacles
    assert predict_classes(model, result.adversarial) == [3, 3]
