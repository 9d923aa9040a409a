"""Success is verified on the caller's model, for each image separately."""

import copy

import pytest
import torch

from cw_core import attack
from cw_core.engine.task import prepare_task
from tests.engine.conftest import predict_classes

STEP_COUNT = 40


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_success_holds_in_the_models_dtype(mnist, digits, targets, dtype):
    model = copy.deepcopy(mnist).to(dtype)
    result = attack(model, digits[:8], targets[:8], steps=STEP_COUNT)
    assert result and predict_classes(model, result.adversarial.to(dtype)) == targets[:8].tolist()
    assert all(weight.dtype == dtype for weight in model.parameters())


def test_search_is_retried_until_the_original_model_agrees(mnist, digits):
    model = copy.deepcopy(mnist)
    search_model = prepare_task(model, digits[:1]).network.search_model
    search_model.register_forward_hook(lambda _module, _input, z: z + 2 * torch.eye(10).to(z)[3])
    result = attack(model, digits[:1], 3, steps=STEP_COUNT)
    assert result and predict_classes(model, result.adversarial) == [3]


def test_result_is_truthy_only_if_every_image_succeeds(mnist, digits):
    result = attack(mnist, digits[:2], 3, kappa=[0, 1e4], steps=STEP_COUNT)
    assert result[0] and not result[1] and not result
