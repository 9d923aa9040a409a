from torch import nn


def build_model(class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, class_count))
