"""Attack one image.

Exits with 1 if the attack fails, and 2 on bad input.
"""

import contextlib
import json
import math
import os
import reprlib
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy from torch import Tensor

from cw_core.cli.options import (
    add_defence_option,
    add_kappa_option,
    add_model_option,
    add_norm_option,
    add_reject_class_option,
)
from cw_core.cli.output import print_notes, validate_distinct_paths, write_with_backup
from cw_core.display.figure_files import encode_figure, get_figure_format
from cw_core.errors import InputError
from cw_core.files import validate_writable
lazy from cw_core.attacks.api import attack
lazy from cw_core.data.images import (
    MODE_DESCRIPTIONS,
    PreprocessedImage,
    PreprocessingMode,
    convert_to_pixels,
    encode_png,
    read_preprocessed_image,
)
lazy from cw_core.data.labels import UNLABELLED
lazy from cw_core.data.masks import read_mask
lazy from cw_core.engine.result import Result
lazy from cw_core.evaluation.class_names import parse_class, parse_reject_class
lazy from cw_core.evaluation.defence_chain import load_defence_chain
lazy from cw_core.experiments.probing import predict_logits
lazy from cw_core.experiments.targets import RANKED_TARGETS
lazy from cw_core.models.accuracy import measure_accuracy
lazy from cw_core.models.building import build_model
lazy from cw_core.models.cards import Card
lazy from cw_core.models.inputs import open_samples
lazy from cw_core.models.registry import load_card
lazy from cw_core.report.formatting import describe_result

EXIT_ATTACK_FAILED = 1


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "image_path", type=Path, nargs="?", metavar="image",
        help="PNG, JPEG, HEIC or another common format",
    )  # fmt: skip
    source.add_argument(
        "--sample", dest="sample_index", type=int, metavar="INDEX",
        help="attack one of the model's samples, counted from 0, instead of a file",
    )  # fmt: skip
    add_model_option(parser)
    add_defence_option(parser)
    parser.add_argument(
        "--target",
        help="a class's name or index, runner-up or least-likely (default: untargeted)",
    )
    add_reject_class_option(parser)
    add_norm_option(parser, "l2")
    add_kappa_option(parser)
    parser.add_argument(
        "--c", type=float, help="run the paper's solver at this c (default: search for c)"
    )
    parser.add_argument("--solver", choices=("fast", "paper"), default="fast", help="default: fast")
    parser.add_argument(
        "--mask", dest="mask_source", metavar="MASK",
        help="the pixels that may change: an image that is light or opaque there, or the mask's "
        "text from a link",
    )  # fmt: skip
    parser.add_argument(
        "--reading", dest="preprocessing_mode", choices=("exact", "prepared"),
        help="the preprocessing mode for a 28×28 digit: unchanged, or normalised like MNIST "
        "(default: detected)",
    )  # fmt: skip
    parser.add_argument(
        "--out", dest="output_path", type=Path, metavar="FILE.png",
        help="the output file for the adversarial image, written on success",
    )  # fmt: skip
    parser.add_argument(
        "--figure", dest="figure_path", type=Path, metavar="FILE",
        help="the output file for the labelled figure x + δ = x′, written on success: "
        ".png, .svg or .pdf",
    )  # fmt: skip
    parser.add_argument(
        "--json", dest="as_json", action="store_true", help="print the result as JSON"
    )


def run_command(
    image_path: Path | None,
    sample_index: int | None,
    model_name: str,
    defences: list[str],
    target: str | None,
    reject_class_text: str | None,
    mask_source: str | None,
    preprocessing_mode: PreprocessingMode | None,
    output_path: Path | None,
    figure_path: Path | None,
    as_json: bool,
    **attack_options: Any,
) -> int:
    card = load_card(model_name)
    if image_path:
        preprocessed = read_preprocessed_image(image_path, card.input_format, preprocessing_mode)
        _print_preprocessing_notes(image_path, preprocessed)
        x, label, preprocessing_mode = preprocessed.image, None, preprocessed.mode
    elif preprocessing_mode:
        raise InputError(f"--reading {preprocessing_mode} applies to a file, not to --sample.")
    else:
        x, label = _read_sample(card, sample_index or 0)
    mask = None if mask_source is None else read_mask(mask_source, card.input_format)
    _validate_output_paths(output_path, figure_path, [image_path, mask_source])
    chain = load_defence_chain(defences)
    card, undefended_model, _ = build_model(card)
    reject_class = parse_reject_class(reject_class_text, card.classes)
    with contextlib.suppress(InputError):  # the attack does not need the samples
        print_notes(measure_accuracy(card, undefended_model, open_samples(card)).summary)

    model = chain.wrap_model(undefended_model, card.input_size)
    target_class = None
    if target is not None:
        target_class = _parse_target(target, card.classes, predict_logits(model, x), reject_class)
    result = attack(
        model, x, target_class, mask=mask, reject_class=reject_class,
        labels=None if label == reject_class else label, **attack_options,
    )  # fmt: skip
    if output_path and result.success:
        write_with_backup(output_path, encode_png(convert_to_pixels(result.adversarial[0])))
    if figure_path and result.success:
        painter = result.create_figure_painter(card.classes)
        write_with_backup(figure_path, encode_figure(painter, get_figure_format(figure_path)))
    if as_json:
        print(json.dumps(_serialise_result(result, card.classes) | {"reading": preprocessing_mode}))
    else:
        print(describe_result(result, card.classes), *result.obstacles, sep="\n")
    return 0 if result.success else EXIT_ATTACK_FAILED


def _read_sample(card: Card, index: int) -> tuple[Tensor, int | None]:
    """Return the sample at `index`, as 1×C×H×W, and its label if it has one."""
    samples = open_samples(card)
    if not 0 <= index < len(samples):
        raise InputError(
            f"--sample must be from 0 to {len(samples) - 1} for {card.name}, "
            f"got {reprlib.repr(index)}."
        )
    label = int(samples.labels[index])
    return samples.read_image(index), None if label == UNLABELLED else label


def _parse_target(
    text: str, class_names: tuple[str, ...], logits: Tensor, reject_class: int | None
) -> int:
    """Return the class for `--target`. The ranking by `logits` omits `reject_class`."""
    ranking = logits.flatten().argsort(descending=True).tolist()
    ranking = [index for index in ranking if index != reject_class]
    aliases = {name: ranking[rank] for name, rank in RANKED_TARGETS.items()}
    target_class = parse_class("--target", text, class_names, aliases)
    if target_class == reject_class:
        raise InputError(
            f"--target must differ from --reject-class, got {class_names[target_class]!r} for both."
        )
    return target_class


def _validate_output_paths(
    output_path: Path | None, figure_path: Path | None, inputs: Sequence[Path | str | None]
) -> None:
    if output_path and output_path.suffix.lower() != ".png":
        raise InputError(
            f"--out must end in .png, got {output_path}. A lossy format would undo the attack."
        )
    if figure_path:
        get_figure_format(figure_path, "--figure")
    paths = {"--out": output_path, "--figure": figure_path}
    validate_distinct_paths(paths)
    input_files = {os.path.realpath(path) for path in inputs if path}
    for option, path in paths.items():
        if path and os.path.realpath(path) in input_files:
            raise InputError(f"{option} {path} would replace an input image. Choose another file.")
        if path:
            validate_writable(path)


def _print_preprocessing_notes(image_path: Path, preprocessed: PreprocessedImage) -> None:
    print_notes(*preprocessed.notes)
    if alternative := preprocessed.alternative_mode:
        print_notes(
            f"{image_path.name} was read {MODE_DESCRIPTIONS[preprocessed.mode]}. "
            f"With --reading {alternative} it is read {MODE_DESCRIPTIONS[alternative]}."
        )


def _serialise_result(result: Result, class_names: tuple[str, ...]) -> dict[str, object]:
    numbers = {
        name: float(getattr(result, name))
        for name in ("distance", "margin", "kappa", "c", "seconds")
    }
    return {
        "success": bool(result.success),
        "before": class_names[int(result.original_logits.argmax())],
        "after": class_names[int(result.logits.argmax())],
        "target": None if result.targets is None else class_names[int(result.targets)],
        "norm": result.norm,
        **{name: value if math.isfinite(value) else None for name, value in numbers.items()},
        "obstacles": [str(obstacle) for obstacle in result.obstacles],
    }
