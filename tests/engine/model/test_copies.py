"""The search runs on a cached copy of the model, which is invalidated when the model changes."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cw_core import attack
from cw_core.engine.task import prepare_task
from tests.engine.conftest import WrappedModel, predict_classes

GLOBAL_STATE = {"bias": 0.0}
MUTATIONS = {  # each one raises the logit of class 3
    "config attribute": lambda model: setattr(model.config, "bias", 1e3),
    "nested list": lambda model: model.config.extra_biases.append(1e3),
    "unregistered tensor": lambda model: model.tensor.fill_(1e3),
    "parameter data": lambda model: model.network[1][-1].bias.data[3:4].fill_(1e3),
    "global variable": lambda _model: GLOBAL_STATE.update(bias=1e3),
    "new hook": lambda model: model.register_forward_hook(
        lambda _module, _input, z: z + 1e3 * torch.eye(10).to(z)[3]
    ),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_in_place_mutation_reaches_the_search_model(mnist, digits, monkeypatch, mutation):
    def forward(model, images):
        config = model.config
        bias = model.tensor + config.bias + sum(config.extra_biases) + GLOBAL_STATE["bias"]
        return model.network(images) + bias * torch.eye(10).to(images)[3]

    monkeypatch.setitem(GLOBAL_STATE, "bias", 0.0)
    config = SimpleNamespace(bias=0.0, extra_biases=[])
    model = WrappedModel(mnist, forward, config=config, tensor=torch.zeros(()))
    first_network = prepare_task(model, digits[:1]).network
    assert prepare_task(model, digits[:1]).network.search_model is first_network.search_model
    MUTATIONS[mutation](model)
    network = prepare_task(model, digits[:1]).network
    assert network.compute_logits(digits[:1].to(network.device)).argmax() == 3


def test_recurrent_layer_is_differentiable_without_dropout(mnist, digits):
    def forward(model, images):
        return model.network(images) + model.lstm(images[:, 0])[0][:, -1]

    lstm = nn.LSTM(28, 10, num_layers=2, batch_first=True, dropout=0.5)
    model = WrappedModel(mnist, forward, lstm=lstm)
    result = attack(model, digits[:2], [3, 8], steps=40)
    assert result and not result.obstacles and predict_classes(model, result.adversarial) == [3, 8]
    copied_lstm = prepare_task(model, digits[:1]).network.search_model.model.lstm
    assert copied_lstm.training  # cuDNN has no backward pass in evaluation mode
    assert not lstm.training and lstm.dropout == 0.5
