"""Follow a perturbation through the layers of a model."""
