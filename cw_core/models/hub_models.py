"""Generating cards for Hugging Face image classifiers from their configuration files.

Only architectures that timm or transformers implement are built. A repository's code is never run.

Results files store a digest of the import paths of `timm_network` and `transformers_network`, and
of their arguments. Renaming any of these would prevent such a file from being resumed.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from PIL import Image
from torch import Tensor, nn

from cw_core.errors import InputError
from cw_core.models.card_fields import validate_card_fields
from cw_core.models.cards import Card, read_imagenet_classes
from cw_core.models.downloads import NotOnHubError, download_file, find_cached_file
from cw_core.models.hub_preprocessing import LibraryTransform, measure_transform

type JsonObject = dict[str, Any]
# Prefixes of the config keys with which transformers would download model code or kernels.
_REMOTE_CODE_PREFIXES = ("_", "auto_map", "attn_impl", "experts_impl", "quantization", "custom_")


class _UnsupportedModelError(Exception):
    """A repository cannot be used. The message is a predicate that follows its name."""


def create_hub_card(name: str) -> Card:
    """Return a card for OWNER/REPOSITORY[@REVISION], whose `file` is its cached config.json."""
    file = download_file(f"hf://{name}/config.json")
    repository = f"{name.partition('@')[0]}@{file.parent.name}"  # the directory names the commit
    try:
        config = json.loads(file.read_bytes())
        is_timm = "pretrained_cfg" in config or "architecture" in config
        library = "timm" if is_timm else "transformers"
        if not find_spec(library):
            raise InputError(
                f"{name} needs {library}. Install it with: pip install {library} "
                '(or pip install "cw-explorer[hub]" for both timm and transformers).'
            )
        convert_config = _convert_timm_config if is_timm else _convert_transformers_config
        fields, transform = convert_config(repository, config)
    except _UnsupportedModelError as error:
        raise InputError(f"{name} {error}") from error
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, OSError, RuntimeError, AssertionError) as error:
        raise InputError(
            f"{name} is not an image classifier that timm or transformers can build ({error!r})."
        ) from error
    fields |= {
        "description": f"{name}, from Hugging Face.",
        "samples": "imagenet",
        "weights": _find_weights_uri(repository),
        "input_size": list(transform.input_size),
        "mean": list(transform.mean),
        "std": list(transform.std),
    }
    try:
        return Card(
            name,
            file,
            **validate_card_fields(fields),
            transform=transform,
            source_arguments={"repository": repository} if is_timm else {},
        )
    except InputError as error:
        raise InputError(f"{name} has an unsupported configuration: {error}") from error


def _convert_timm_config(
    repository: str, config: JsonObject
) -> tuple[JsonObject, LibraryTransform]:
    """Return the card fields and the preprocessing of a timm model."""
    timm = import_module("timm")
    if not timm.is_model(config["architecture"]):
        raise _UnsupportedModelError(
            f"needs the architecture {config['architecture']!r}, which this version of timm lacks."
        )
    arguments = timm.models.resolve_model_input_args(_get_timm_name(repository))
    pretrained_config = arguments["pretrained_cfg"]
    if not (class_count := pretrained_config["num_classes"]):
        raise _UnsupportedModelError("is a feature extractor, and has no classifier to attack.")
    data_config = timm.data.resolve_data_config(pretrained_cfg=pretrained_config)
    transform = LibraryTransform(
        repository,
        timm.data.create_transform(**data_config),
        *(tuple(data_config[key]) for key in ("input_size", "mean", "std")),
    )
    names = pretrained_config.get("label_names") or config.get("labels")
    if isinstance(names, dict):  # by index, and possibly sparse
        names = [names.get(str(index), str(index)) for index in range(class_count)]
    if names and (descriptions := pretrained_config.get("label_descriptions")):
        names = [descriptions.get(name, name) for name in names]
    if not names and class_count == 1000:  # timm omits ImageNet's class names
        names = read_imagenet_classes()
    fields = {
        "architecture": f"{__name__}.timm_network",
        "arguments": {
            "name": config["architecture"],
            "settings": {**(config.get("model_args") or {}), "num_classes": class_count},
        },
        "classes": _strip_synonyms(names) if names else list(range(max(2, class_count))),
    }
    return fields, transform


def timm_network(name: str, settings: JsonObject, repository: str) -> nn.Module:
    """Build the model in `repository` with timm's loader, which converts older checkpoints.

    Args:
        name: the architecture in its config.json.
        settings: its keyword arguments in config.json, which timm reads and filters itself.
        repository: OWNER/REPOSITORY@COMMIT, whose weights are in the download cache.
    """
    network = import_module("timm").create_model(
        _get_timm_name(repository), pretrained=True, num_classes=settings["num_classes"]
    )
    network.has_loaded_weights = True  # so that `build_model` does not load them again
    return network  # type: ignore[no-any-return]


def _get_timm_name(repository: str) -> str:
    """Return a name with which timm reads the cached snapshot, and makes no request."""
    return f"local-dir:{download_file(f'hf://{repository}/config.json').parent}"


def _convert_transformers_config(
    repository: str, config: JsonObject
) -> tuple[JsonObject, LibraryTransform]:
    """Return the card fields and the preprocessing of a transformers model."""
    if not any("ForImageClassification" in name for name in config.get("architectures") or ()):
        raise _UnsupportedModelError("is not an image classifier.")
    transformers = import_module("transformers")
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise _UnsupportedModelError(
            f"has model_type {config['model_type']!r} and needs remote code, which is never run."
        )
    directory = download_file(f"hf://{repository}/preprocessor_config.json").parent
    with _suppress_transformers_logging():
        processor = transformers.AutoImageProcessor.from_pretrained(
            directory, trust_remote_code=False
        )

    def preprocess(image: Image.Image) -> Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]  # type: ignore[no-any-return]

    mode = "L" if config.get("num_channels") == 1 else "RGB"
    names_by_index = {int(index): name for index, name in config.get("id2label", {}).items()}
    names = [names_by_index[index] for index in sorted(names_by_index)]
    fields = {
        "architecture": f"{__name__}.transformers_network",
        "arguments": {"repository": repository},
        "classes": _strip_synonyms(names) if len(names) > 1 else [0, 1],
    }
    return fields, measure_transform(repository, preprocess, mode)


def transformers_network(repository: str) -> nn.Module:
    """Build the model in `repository`, with its weights.

    transformers must load the weights itself, because it renames their keys between versions.
    """
    transformers = import_module("transformers")
    directory = download_file(f"hf://{repository}/config.json").parent  # it has the weights too
    config = json.loads((directory / "config.json").read_bytes(), object_hook=_remove_code_keys)
    with _suppress_transformers_logging():
        network, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
            directory,
            config=transformers.AutoConfig.for_model(**config),
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"The weights of {repository} lack {missing_keys[0]}, "
            "which would be initialised randomly."
        )
    network.has_loaded_weights = True  # so that `build_model` does not load them again
    return network.float()  # type: ignore[no-any-return]


def _find_weights_uri(repository: str) -> str:
    """Prefer safetensors, and fall back to PyTorch's format, the only one in older repositories."""
    safetensors_uri = f"hf://{repository}/model.safetensors"
    pytorch_uri = f"hf://{repository}/pytorch_model.bin"
    if find_cached_file(pytorch_uri):
        return pytorch_uri
    try:
        download_file(safetensors_uri)
    except NotOnHubError:
        return pytorch_uri
    return safetensors_uri


def _remove_code_keys(config: JsonObject) -> JsonObject:
    return {
        key: value for key, value in config.items() if not key.startswith(_REMOTE_CODE_PREFIXES)
    }


def _strip_synonyms(names: Sequence[str]) -> list[str]:
    """Keep the first synonym of each ImageNet class name, such as "tench, Tinca tinca"."""
    return [name.partition(", ")[0] for name in names] if len(names) >= 1000 else list(names)


@contextlib.contextmanager
def _suppress_transformers_logging() -> Iterator[None]:
    """Keep transformers' progress bars and warnings out of a command's output."""
    logging = import_module("transformers").utils.logging
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
