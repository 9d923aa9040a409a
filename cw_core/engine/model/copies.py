"""A faster copy of a model to search on, and a fingerprint that shows when it is stale."""

import copy
import io
import pickle
from collections import OrderedDict
from itertools import chain
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cw_core.engine.model.outputs import OutputFormat, call_model
from cw_core.engine.model.wrapper import preserve_model_state


class ModelCopy(nn.Module):
    """`model` frozen, in evaluation mode, on `device`. It takes and returns float32.

    It computes in `dtype`, and shares the storage of the parameters that need no conversion.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        memory_format: torch.memory_format,
        output_format: OutputFormat,
    ) -> None:
        super().__init__()
        self.device, self.dtype, self.output_format = device, dtype, output_format

        def convert_tensor(tensor: Tensor) -> Tensor:
            return tensor.detach().to(
                device,
                dtype if tensor.is_floating_point() else None,
                copy=tensor.is_inference() or not isinstance(tensor, nn.Parameter),
                memory_format=memory_format if tensor.ndim == 4 else torch.preserve_format,
            )

        with preserve_model_state(model), torch.no_grad():
            # deepcopy's memo converts each tensor as it is copied, plain attributes included.
            attributes = (value for module in model.modules() for value in vars(module).values())
            tensors = (*model.buffers(), *(v for v in attributes if isinstance(v, Tensor)))
            memo = {id(tensor): convert_tensor(tensor) for tensor in tensors}
            memo |= {id(w): nn.Parameter(convert_tensor(w), False) for w in model.parameters()}
            self.model = copy.deepcopy(model, memo).to(device, dtype)
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
                module.training, module.dropout = True, 0.0
            # torchvision's first Compose is not a module, but its transforms are.
            composed = (getattr(value, "transforms", None) for value in vars(module).values())
            for member in chain([module], *(each for each in composed if isinstance(each, list))):
                _ResidentNormalize.convert_module(member, device)

    def forward(self, images: Tensor) -> Tensor:
        scores = call_model(self.model, images.to(self.dtype), self.output_format.output_index)
        return self.output_format.convert_to_logits(scores)


class _ResidentNormalize(nn.Module):
    """torchvision's Normalize, with its constants on the device.

    The original copies them from the host and tests them there in each pass, which a CUDA graph
    cannot capture.
    """

    mean: Tensor
    std: Tensor

    @staticmethod
    def convert_module(module: Any, device: torch.device) -> None:
        """Convert `module` in place, if it is either version of that transform."""
        kind = type(module)
        if kind.__name__ == "Normalize" and kind.__module__.startswith("torchvision.transforms"):
            module.__class__ = _ResidentNormalize
            module.mean, module.std = (
                torch.as_tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)
                for values in (module.mean, module.std)
            )

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean.to(images.dtype)) / self.std.to(images.dtype)


class Fingerprint(NamedTuple):
    """All the state that a copy takes from its model.

    Tensors are compared by value, since a write through `.data` changes no version counter.
    """

    structure: object
    tensors: list[Tensor]

    @staticmethod
    def compute(model: nn.Module, *context: object) -> Fingerprint:
        """Return the fingerprint of `model` and of any other values in `context`."""
        pickler = _StructurePickler(buffer := io.BytesIO())
        try:
            with preserve_model_state(model):
                pickler.dump(model)
        except Exception:  # a model that cannot be pickled matches no fingerprint
            return Fingerprint(object(), [])
        return Fingerprint((buffer.getvalue(), context), pickler.tensors)

    def clone_tensors(self) -> Fingerprint:
        """Return a snapshot that later changes to the model do not affect."""
        return self._replace(tensors=[tensor.detach().clone() for tensor in self.tensors])

    def matches(self, other: Fingerprint) -> bool:
        return self.structure == other.structure and all(
            map(torch.equal, self.tensors, other.tensors, strict=True)
        )


class _StructurePickler(pickle.Pickler):
    """Visits exactly what `deepcopy` copies. Its output is compared, and never unpickled."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: object) -> Any:
        if type(value) is OrderedDict:  # a module has a dozen, and pickle is slow on them
            return str, tuple(value.items())
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return str, (str(value.dtype), str(value.device))
        is_shared = isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType)
        return (str, (id(value),)) if is_shared and value is not str else NotImplemented
