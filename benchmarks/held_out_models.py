"""Small robust models, held out from tuning, on which to check the solver's strength.

python -m benchmarks.held_out_models DATA_DIRECTORY trains them, from mnist.npz and cifar10.npz.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import conv2d, cross_entropy, linear, normalize

from benchmarks.measurement import CACHE_DIRECTORY

BATCH_SIZE = 128


def build_cnn(channel_count: int, image_side: int, activation: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(channel_count, 16, 4, 2, 1), activation()),
        *(nn.Conv2d(16, 32, 4, 2, 1), activation()),
        *(nn.Flatten(), nn.Linear(2 * image_side**2, 128), activation(), nn.Linear(128, 10)),
    )


def build_mlp() -> nn.Sequential:
    layers = nn.Linear(784, 256), nn.GELU(), nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 10)
    return nn.Sequential(nn.Flatten(), *layers)


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.positions = nn.Parameter(0.1 * torch.randn(16, width))
        layer = nn.TransformerEncoderLayer(width, 3, 2 * width, 0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.encoder(tokens).mean(1))  # type: ignore[no-any-return]


def compute_pgd_loss(
    model: nn.Module, x: Tensor, labels: Tensor, epsilon: float, is_l2: bool
) -> Tensor:
    """Return the loss after three steps of L2 or L∞ PGD (Madry et al., 2018)."""
    delta = torch.zeros_like(x) if is_l2 else epsilon * (2 * torch.rand_like(x) - 1)
    for _ in range(3):
        loss = cross_entropy(model((x + delta.requires_grad_()).clamp(0, 1)), labels)
        (gradient,) = torch.autograd.grad(loss, delta)
        direction = normalize(gradient.flatten(1)).view_as(gradient) if is_l2 else gradient.sign()
        delta = delta.detach() + 0.6 * epsilon * direction
        delta = delta.renorm(2, 0, epsilon) if is_l2 else delta.clamp(-epsilon, epsilon)
    return cross_entropy(model((x + delta).clamp(0, 1)), labels)


def compute_ibp_loss(model: nn.Module, x: Tensor, labels: Tensor, epsilon: float) -> Tensor:
    """Return the interval bound propagation loss (Gowal et al., 2018), mixed with the clean one."""
    lower, upper = (x - epsilon).clamp(min=0), (x + epsilon).clamp(max=1)
    for layer in model.children():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            op = linear if isinstance(layer, nn.Linear) else partial(conv2d, stride=2, padding=1)
            centre, radius = layer((upper + lower) / 2), op((upper - lower) / 2, layer.weight.abs())
            lower, upper = centre - radius, centre + radius
        else:
            lower, upper = layer(lower), layer(upper)
    worst_case_logits = upper.scatter(1, labels[:, None], lower.gather(1, labels[:, None]))
    # Wide bounds get a lower weight, since their gradient would deactivate every ReLU.
    weight = min(0.5, 4 * epsilon) / (1 + (upper - lower).mean().detach())
    robust_loss = cross_entropy(worst_case_logits, labels)
    return weight * robust_loss + (1 - weight) * cross_entropy(model(x), labels)


class HeldOutRecipe(NamedTuple):
    dataset: str
    build_model: Callable[[], nn.Module]
    compute_loss: Callable[[nn.Module, Tensor, Tensor, float], Tensor]
    epsilon: float  # reached halfway through training
    step_count: int


_compute_linf_loss = partial(compute_pgd_loss, is_l2=False)
_compute_l2_loss = partial(compute_pgd_loss, is_l2=True)
HELD_OUT_RECIPES = {
    "mnist-intervals": HeldOutRecipe(
        "mnist", partial(build_cnn, 1, 28, nn.ReLU), compute_ibp_loss, 0.3, 3000
    ),
    "mnist-dense-l2": HeldOutRecipe("mnist", build_mlp, _compute_l2_loss, 2.0, 2000),
    "mnist-transformer": HeldOutRecipe("mnist", VisionTransformer, _compute_linf_loss, 0.2, 1200),
    "cifar-silu": HeldOutRecipe(
        "cifar10", partial(build_cnn, 3, 32, nn.SiLU), _compute_linf_loss, 8 / 255, 1200
    ),
    "cifar-intervals": HeldOutRecipe(
        "cifar10", partial(build_cnn, 3, 32, nn.ReLU), compute_ibp_loss, 8 / 255, 2500
    ),
}


def train_held_out_model(name: str, data_directory: Path) -> None:
    """Train the model, and save its weights in `CACHE_DIRECTORY`."""
    recipe = HELD_OUT_RECIPES[name]
    with np.load(data_directory / f"{recipe.dataset}.npz") as arrays:
        pixels, labels = torch.from_numpy(arrays["x_train"]), torch.from_numpy(arrays["y_train"])
    pixels = pixels.reshape(*pixels.shape[:3], -1).permute(0, 3, 1, 2)
    torch.manual_seed(0)
    model = recipe.build_model()
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, recipe.step_count)
    for step in range(recipe.step_count):
        rows = torch.randint(len(pixels), (BATCH_SIZE,))
        epsilon = recipe.epsilon * min(1, (2 * step + 1) / recipe.step_count)
        loss = recipe.compute_loss(
            model, pixels[rows] / 255, labels[rows].flatten().long(), epsilon
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        scheduler.step()
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    save_file(model.state_dict(), CACHE_DIRECTORY / f"{name}.safetensors")


def load_held_out_model(name: str) -> nn.Module:
    model = HELD_OUT_RECIPES[name].build_model()
    model.load_state_dict(load_file(CACHE_DIRECTORY / f"{name}.safetensors"))
    return model.eval().requires_grad_(False)


if __name__ == "__main__":
    for model_name in HELD_OUT_RECIPES:
        train_held_out_model(model_name, Path(sys.argv[1]))
