from torch import nn


def linear(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))
