"""Fixtures that all test packages share."""

from functools import cache

import pytest
import torch

from cw_core import load_model, load_samples
from cw_core.experiments.probing import predict_logits
from cw_core.experiments.targets import sample_targets


@pytest.fixture(scope="session")
def load_cached_model():
    """Return a `load_model` that loads each model once per test run."""
    return cache(load_model)


@pytest.fixture(scope="session")
def mnist(load_cached_model):
    return load_cached_model("mnist")


@pytest.fixture(scope="session")
def digits():
    """Return the MNIST sample images, N×1×28×28."""
    return load_samples("mnist")[0]


@pytest.fixture(scope="session")
def targets(mnist, digits):
    """Return a seeded random target class for each of the first 30 `digits`."""
    return sample_targets(predict_logits(mnist, digits[:30]), range(30))


@pytest.fixture(scope="session", autouse=True)
def _use_temporary_disk_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CW_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _restore_thread_count():
    """Restore torch's thread count, which the app's exported Python snippet sets."""
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)
