"""Finding a network's state dict in common checkpoint formats and layouts."""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeIs

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cw_core.errors import InputError
from cw_core.models.unpickling import (
    FunctionCallError,
    PickledObject,
    read_torch_file,
    rebuild_tensor,
)

type StateDict = dict[str, Tensor]
COMMON_CHECKPOINT_KEYS = ("", "state_dict", "model_state_dict", "model", "net")
_REMEDY = "Save the weights with torch.save(model.state_dict(), FILE)."
_SAFETENSORS_HEADER = re.compile(rb".{4}\0{4}\{", re.DOTALL)
_TORCH_HEADER = re.compile(  # a zip archive, the magic number before 1.6, or 0.1's tar archive
    rb"PK\x03\x04|.{0,13}\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8|L?119547037146038801333356|.{257}ustar",
    re.DOTALL,
)
# For each kind of file that is mistaken for a checkpoint: a pattern of its first bytes.
_OTHER_HEADERS = {
    rb"\Z": "is empty. Download or save it again.",
    rb"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to get the weights.",
    rb"(?i)\s*<(!doctype|html)": "is a web page. Download the file that the page links to.",
    rb"\x89HDF": f"is in the HDF5 format, which is not supported. {_REMEDY}",
    rb"\x1f\x8b": "is compressed with gzip. Extract it first.",
    rb"\x80[\x02-\x05]": f"is a plain pickle, and not a checkpoint from torch.save. {_REMEDY}",
}
# Likewise for zip archives: the suffix of a member's name.
_OTHER_ARCHIVES = {
    "/constants.pkl": f"is a TorchScript archive, which is not supported. {_REMEDY}",
    "/archive_format": (
        'is a torch.export archive, which may contain code. Set "weights" to "included", and '
        '"architecture" to a function that returns torch.export.load(FILE).module().'
    ),
    ".npy": f"contains NumPy arrays, and is not a checkpoint from torch.save. {_REMEDY}",
}


def read_state_dict(
    file: Path, expected_keys: Collection[str], checkpoint_key: str | None = None
) -> StateDict:
    """Return the state dict in `file`, without the prefixes and tensors of any wrapper module.

    Args:
        file: a safetensors file or a checkpoint from `torch.save`, with any suffix.
        expected_keys: the keys of the network's own state dict.
        checkpoint_key: the dotted path of the state dict in the checkpoint, which may continue
            with a key prefix. None detects it.
    """
    state_dicts = _read_state_dicts(file)
    if checkpoint_key and checkpoint_key not in state_dicts:
        for path, state_dict in list(state_dicts.items()):
            prefix = f"{checkpoint_key.removeprefix(f'{path}.').rstrip('.')}."
            if selected := _select_prefix(state_dict, prefix):
                state_dicts[checkpoint_key] = selected
    complete_paths = [
        path
        for path, state_dict in state_dicts.items()
        if _find_prefixes(state_dict, expected_keys)
        or _find_prefixes(_remove_wrapper_names(state_dict), expected_keys)
    ]
    paths = complete_paths or list(state_dicts)
    key = checkpoint_key or next((key for key in COMMON_CHECKPOINT_KEYS if key in paths), None)
    if key is None and len(paths) == 1:
        key = paths[0]
    if key not in state_dicts:
        raise InputError(f'"checkpoint_key" must be one of: {", ".join(paths)}; got {key!r}.')
    return _strip_key_prefix(state_dicts[key], expected_keys)


def _read_state_dicts(file: Path) -> dict[str, StateDict]:
    """Return every mapping of tensors in `file`, by its dotted path. There is at least one."""
    with file.open("rb") as stream:
        header = stream.read(512)
    try:
        if _SAFETENSORS_HEADER.match(header):
            return {"": load_file(file)}
        if problem := _describe_other_format(file, header):
            raise InputError(f"{file.name} {problem}")
        nodes = dict(_iter_mappings(read_torch_file(file), ""))
        state_dicts = {
            path: tensors for path, node in nodes.items() if (tensors := _collect_tensors(node))
        }
    except InputError:
        raise
    except FunctionCallError as error:
        raise InputError(
            f"{file.name} contains code (a call to {error}), which is never run from a weights "
            f"file. {_REMEDY}"
        ) from error
    except (SafetensorError, zipfile.BadZipFile, EOFError) as error:
        raise InputError(f"{file.name} is truncated or corrupt. Download it again.") from error
    except Exception as error:  # a malformed pickle can raise any type
        raise InputError(f"{file.name} is truncated or corrupt ({error}).") from error
    modules = [node for node in nodes.values() if _is_pickled_module(node)]
    if modules and all(len(state_dict) < 2 for state_dict in state_dicts.values()):
        raise InputError(
            f"{file.name} contains code (a pickled {modules[0].import_path}), which is never run "
            f"from a weights file. {_REMEDY}"
        )
    if not state_dicts:
        raise InputError(f"{file.name} contains no state dict. {_REMEDY}")
    return state_dicts


def _describe_other_format(file: Path, header: bytes) -> str | None:
    """Return a predicate that says what `file` is, or None if `torch.save` may have written it."""
    if not _TORCH_HEADER.match(header):
        matches = (text for pattern, text in _OTHER_HEADERS.items() if re.match(pattern, header))
        return next(matches, f"is neither safetensors nor a checkpoint from torch.save. {_REMEDY}")
    if header.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
        for suffix, text in _OTHER_ARCHIVES.items():
            if any(name.endswith(suffix) for name in names):
                return text
        if not any(name.endswith("/data.pkl") for name in names):
            return "is a zip archive of other files. Extract the checkpoint from it."
    return None


def _iter_mappings(
    node: object, path: str, ancestors: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield each mapping in `node` with its dotted path."""
    if not isinstance(node, Mapping | list | tuple) or id(node) in ancestors:
        return
    if isinstance(node, Mapping):
        yield path, node
        # An optimiser's state has integer keys.
        children = {key: value for key, value in node.items() if isinstance(key, str)}
    else:
        children = {str(index): value for index, value in enumerate(node)}
    for key, child in children.items():
        yield from _iter_mappings(child, f"{path}.{key}".lstrip("."), (*ancestors, id(node)))


def _collect_tensors(node: Mapping[object, object]) -> StateDict:
    tensors = {str(key): rebuild_tensor(value) for key, value in node.items()}
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


def _is_pickled_module(node: object) -> TypeIs[PickledObject]:
    return (
        isinstance(node, PickledObject)
        and isinstance(node.state, dict)
        and "_modules" in node.state
    )


def _strip_key_prefix(state_dict: StateDict, expected_keys: Collection[str]) -> StateDict:
    """Return the tensors under the prefix at which `state_dict` has all of `expected_keys`."""
    if "" in _find_prefixes(state_dict, expected_keys):
        return state_dict
    state_dict = _remove_wrapper_names(state_dict)
    prefixes = _find_prefixes(state_dict, expected_keys)
    if not prefixes:
        return state_dict
    selected, *others = (_select_prefix(state_dict, prefix) for prefix in prefixes)
    is_ambiguous = any(
        not selected[key].equal(other[key]) for other in others for key in selected.keys() & other
    )
    if is_ambiguous and prefixes[0].rstrip(".") not in COMMON_CHECKPOINT_KEYS:
        names = ", ".join(prefix.rstrip(".") for prefix in prefixes)
        raise InputError(
            f'It has several sets of weights. Set "checkpoint_key" to one of: {names}.'
        )
    return selected


def _find_prefixes(state_dict: StateDict, expected_keys: Collection[str]) -> list[str]:
    """Return the prefixes under which all of `expected_keys` occur, with common names first."""
    # BatchNorm supplies this buffer itself if a checkpoint from before PyTorch 0.4.1 lacks it.
    required_keys = [key for key in expected_keys if not key.endswith("num_batches_tracked")]
    if not required_keys:
        return [""]
    first_key = required_keys[0]
    prefixes = [
        key.removesuffix(first_key) for key in state_dict if f".{key}".endswith(f".{first_key}")
    ]
    return sorted(
        (prefix for prefix in prefixes if all(prefix + key in state_dict for key in required_keys)),
        key=lambda prefix: (prefix.rstrip(".") not in COMMON_CHECKPOINT_KEYS, len(prefix)),
    )


def _select_prefix(state_dict: StateDict, prefix: str) -> StateDict:
    """Return the tensors whose keys have `prefix`, with or without wrapper names, and remove it."""
    if not any(key.startswith(prefix) for key in state_dict):
        state_dict = _remove_wrapper_names(state_dict)
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in state_dict.items()
        if key.startswith(prefix)
    }


def _remove_wrapper_names(state_dict: StateDict) -> StateDict:
    """Remove DataParallel's `module.` and torch.compile's `_orig_mod.` from the keys."""
    return {
        re.sub(r"\b(module|_orig_mod)\.", "", key): tensor for key, tensor in state_dict.items()
    }
