"""Helpers that build the kinds of model that users write."""

import copy

import torch
from torch import nn


class WrappedModel(nn.Module):
    """A copy of `network`, whose forward pass is `forward_function(self, images)`."""

    def __init__(self, network, forward_function, **attributes):
        super().__init__()
        self.network, self.forward_function = copy.deepcopy(network), forward_function
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, images):
        return self.forward_function(self, images)


def add_preprocessing(network, function):
    return WrappedModel(network, lambda model, images: model.network(function(images)))


def add_postprocessing(network, function):
    return WrappedModel(network, lambda model, images: function(model.network(images)))


@torch.no_grad()
def predict_classes(model, images):
    return model(images.clone()).argmax(1).tolist()
