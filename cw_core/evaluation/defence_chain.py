"""The defences that a command puts in front of a model, and their identity in a results file."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from cw_core.defences import FunctionDefence, create_defence_layer, defend
from cw_core.defences.imported import read_source_code
from cw_core.errors import InputError
from cw_core.models.building import compute_digest


class DefenceChain(NamedTuple):
    """The layers for a command's `--defence` options, in order."""

    layers: list[nn.Module]
    name: str  # such as "jpeg:50 my_defences.denoise"
    code_digest: str  # of the source files and weights of the user's defences; "" if there are none

    def wrap_model(self, model: nn.Module, input_size: Sequence[int]) -> nn.Module:
        """Return `model` behind the layers. Raise InputError if it rejects their output."""
        if not self.layers:
            return model
        defended_model = defend(model, *self.layers)
        if self.code_digest:
            image = torch.rand(1, *input_size, generator=torch.Generator().manual_seed(0))
            try:
                defended_model.eval()(image)
            except Exception as error:  # the defence is the user's code
                raise InputError(
                    f"The model behind --defence {self.name} failed on an image of shape "
                    f"{list(input_size)}: {error}"
                ) from error
        return defended_model


def load_defence_chain(specifications: Sequence[str]) -> DefenceChain:
    """Resolve `specifications` such as "jpeg:50" or "module.function", importing the latter."""
    layers: list[nn.Module] = [create_defence_layer(text) for text in specifications]
    digest_parts = [
        part
        for layer in layers
        if isinstance(layer, FunctionDefence)
        for part in (
            *read_source_code(layer.import_path, layer.function),
            *layer.state_dict().values(),
        )
    ]
    has_user_code = any(isinstance(layer, FunctionDefence) for layer in layers)
    name = " ".join(layer.extra_repr() for layer in layers)
    return DefenceChain(layers, name, compute_digest(*digest_parts) if has_user_code else "")
