import threading

import pytest
import torch
from torch import nn

from cw_core import attack, robustness
from cw_core.engine.model.random_state import shared_state_lock
from cw_core.engine.preemption import preemption_hook


class CountingModel(nn.Module):
    pass_count = 0  # a class attribute, which copies share

    def __init__(self, noise_std):
        super().__init__()
        self.noise_std = noise_std
        self.weight = nn.Parameter(torch.randn(16, 3, generator=torch.Generator().manual_seed(0)))

    def forward(self, images):
        CountingModel.pass_count += 1
        if self.noise_std:
            images = images + self.noise_std * torch.randn_like(images)
        return (images.flatten(1) - 0.4) @ self.weight


IMAGES = torch.full((1, 1, 4, 4), 0.6)


@pytest.mark.parametrize("noise_std", [0, 0.02])
def test_hook_runs_between_forward_passes_with_no_lock_held(noise_std):
    pass_counts = [CountingModel.pass_count]

    def acquire_lock():
        with shared_state_lock:
            pass

    def record_pass_count():
        pass_counts.append(CountingModel.pass_count)
        other_thread = threading.Thread(target=acquire_lock, daemon=True)
        other_thread.start()
        other_thread.join(30)
        assert not other_thread.is_alive()

    with preemption_hook(record_pass_count):
        attack(CountingModel(noise_std), IMAGES, steps=20)
    assert len(pass_counts) > 20
    assert torch.tensor(pass_counts).diff().max() <= 3


def test_hook_cancels_the_work_and_is_removed():
    class Cancelled(BaseException):
        pass

    def cancel():
        raise Cancelled

    model = CountingModel(0)
    with preemption_hook(cancel), pytest.raises(Cancelled):
        robustness(model, IMAGES, [0])
    assert attack(model, IMAGES).success
