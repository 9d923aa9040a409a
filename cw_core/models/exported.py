"""Support for modules from `torch.export`, which can neither change their mode nor be pickled."""

import inspect
from types import CodeType, FunctionType
from typing import Any

import cloudpickle  # unlike pickle, it serialises classes that a notebook defines
from torch import nn

_GRAPH_ATTRIBUTES = ("_graph", "meta", "shape_env", "_tracer_cls", "_tracer_extras")


def is_exported(module: object) -> bool:
    """Return whether `module` comes from `ExportedProgram.module()`."""
    return isinstance(module, nn.Module) and "range_constraints" in vars(module)


def allow_mode_changes(model: nn.Module) -> None:
    """Remove the `train` and `eval` that raise in exported modules, which ignore the mode."""
    for module in filter(is_exported, model.modules()):
        for name in ("train", "eval"):
            vars(module).pop(name, None)


class ModelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles an exported module as its generated `forward`, which needs no tracing to load."""

    def reducer_override(self, value: Any) -> Any:
        if is_exported(value):
            state = vars(nn.Module()) | {"training": False, "range_constraints": {}}
            state |= {name: vars(value)[name] for name in ("_modules", "_parameters", "_buffers")}
            excluded = {*state, *_GRAPH_ATTRIBUTES, "train", "eval"}
            state |= {name: item for name, item in vars(value).items() if name not in excluded}
            return _create_module, _split_function(type(value).forward), state
        if type(value).__name__ == "GuardsFn":  # it checks the input's shape, in a Dynamo wrapper
            check_shapes = inspect.getclosurevars(value.forward).nonlocals["func"]
            return _create_module, (*_split_function(check_shapes), True)
        return super().reducer_override(value)


def _split_function(function: Any) -> tuple[CodeType, dict[str, Any]]:
    """Return the code and globals of `function`. cloudpickle fails on one that uses torch.ops."""
    code, namespace = function.__code__, function.__globals__
    return code, {name: namespace[name] for name in code.co_names if name in namespace}


def _create_module(code: CodeType, namespace: dict[str, Any], is_static: bool = False) -> nn.Module:
    function = FunctionType(code, namespace)
    methods = {"forward": staticmethod(function) if is_static else function}
    module: nn.Module = type("ExportedModule", (nn.Module,), methods)()
    return module
