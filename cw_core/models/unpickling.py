"""Reading the tensors in a file from `torch.save`, without running any of its code.

`torch.load(weights_only=True)` rejects files from before PyTorch 1.6, pickle protocol 4, and most
objects that training scripts store next to the weights. The unpickler here imports nothing and
calls nothing that the file names: every global becomes an inert `PickledObject` class. Tensors are
rebuilt afterwards, from the recorded arguments.
"""

import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import torch
from torch import Tensor
from torch.serialization import StorageType

# Prefixes of the functions and lower-case types with which ordinary data is pickled.
_DATA_CONSTRUCTORS = (
    *("torch.", "numpy.", "collections.", "datetime.", "copyreg.", "_codecs.encode"),
    *("builtins.set", "builtins.frozenset", "builtins.byte", "builtins.complex"),
    *("builtins.range", "builtins.xrange", "builtins.slice", "builtins.getattr"),
    "functools.partial",
)
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class FunctionCallError(pickle.UnpicklingError):
    """An ordinary unpickler would call the function that the message names."""


class PickledObject(dict[Any, Any]):
    """A record of how a pickle would build an object. It holds the items of a pickled mapping."""

    import_path: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *_: Any, **__: Any) -> PickledObject:
        return super().__new__(cls)

    def __init__(self, *arguments: Any) -> None:
        is_class = self.import_path.rpartition(".")[2].lstrip("_")[:1].isupper()
        if not is_class and not self.import_path.startswith(_DATA_CONSTRUCTORS):
            raise FunctionCallError(self.import_path)
        self.arguments = arguments
        if self.import_path == "collections.OrderedDict":  # Python 2 passes the items here
            self.update(*arguments)

    def __call__(self, *_: Any) -> None:
        raise FunctionCallError(f"the result of {self.import_path}")

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, items: Iterable[Any]) -> None:
        """Discard the items of a pickled list subclass."""

    append = extend


class _InertUnpickler(pickle.Unpickler):
    persistent_load: Callable[[Any], Any]  # torch assigns it

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("torch") and name.endswith("Storage"):
            return StorageType("ByteStorage" if name == "UntypedStorage" else name)
        import_path = f"{_PYTHON_2_MODULES.get(module, module)}.{name}"
        return type(PickledObject.__name__, (PickledObject,), {"import_path": import_path})

    def load(self) -> Any:
        # Before 1.6, a module's class came with source code, which torch would compare and patch.
        load_storage = self.persistent_load
        self.persistent_load = lambda key: (
            key[1] if isinstance(key, tuple) and key[0] == "module" else load_storage(key)
        )
        return super().load()


def _load_pickle(stream: IO[bytes], **options: Any) -> Any:
    return _InertUnpickler(stream, **options).load()


def read_torch_file(file: Path) -> object:
    """Return the contents of `file`. Any object that is not a built-in is a `PickledObject`."""
    pickle_module = SimpleNamespace(__name__=__name__, Unpickler=_InertUnpickler, load=_load_pickle)
    with file.open("rb") as stream:
        # Python 2 wrote binary data as strings, which only Latin-1 always decodes.
        return torch.load(
            stream, "cpu", pickle_module, weights_only=False, mmap=False, encoding="latin1"
        )


def rebuild_tensor(value: object) -> Tensor | None:
    """Return the dense tensor that a value from `read_torch_file` records, or else None."""
    if not isinstance(value, PickledObject):
        return value if isinstance(value, Tensor) else None
    match value.import_path.removeprefix("torch._utils._rebuild_"), value.arguments or value.state:
        case "tensor" | "tensor_v2", (storage, offset, size, stride, *_):
            dtype = storage.dtype
        case "tensor_v3", (storage, offset, size, stride, _, _, dtype_class, *_):
            dtype = vars(torch)[dtype_class.import_path.removeprefix("torch.")]
        case "parameter" | "parameter_with_state" | "torch.nn.parameter.Parameter", (data, *_):
            return rebuild_tensor(data)
        case "torch._tensor._rebuild_from_type_v2", (function, _, arguments, _):
            return rebuild_tensor(function(*arguments))
        case _:
            return None
    elements = torch.empty(0, dtype=dtype, device="cpu").set_(storage._untyped_storage)
    return elements.as_strided(size, stride, offset)  # it checks the bounds
