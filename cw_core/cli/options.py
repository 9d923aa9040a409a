"""Command-line options that several commands share."""

import reprlib
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

MODEL_HELP = "a name from `cw-explorer models`, a card’s path, or OWNER/REPOSITORY on Hugging Face"
MAX_NUMBER = 10**9  # bounds counts and ε


def parse_positive_int(text: str, maximum: int = MAX_NUMBER) -> int:
    # Unlike int, float accepts any number of digits.
    if not text.isdecimal() or not 1 <= (value := float(text)) <= maximum:
        raise ArgumentTypeError(
            f"must be a positive integer up to {maximum:,}, got {reprlib.repr(text)}"
        )
    return int(value)


def add_model_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model", dest="model_name", metavar="MODEL", default="mnist",
        help=f"{MODEL_HELP} (default: mnist)",
    )  # fmt: skip


def add_repeatable_model_option(parser: ArgumentParser, extra_help: str) -> None:
    parser.add_argument(
        "--model", dest="model_names", metavar="MODEL", action="append", default=[],
        help=f"{MODEL_HELP}. It may be repeated. {extra_help}",
    )  # fmt: skip


def add_defence_option(
    parser: ArgumentParser, extra_help: str = "Repeat it to chain several."
) -> None:
    parser.add_argument(
        "--defence", "--defense", dest="defences", metavar="DEFENCE", action="append", default=[],
        help="jpeg:50, bits:3, median:3, blur:1, noise:0.2, or your own preprocessing function as "
        f"MODULE.FUNCTION. {extra_help}",
    )  # fmt: skip


def add_reject_class_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--reject-class", dest="reject_class_text", metavar="CLASS",
        help="the name or index of the class by which a detector rejects an image, which never "
        "counts as a success",
    )  # fmt: skip


def add_norm_option(parser: ArgumentParser, default: str) -> None:
    norms = ("l2", "l0", "linf")
    parser.add_argument(
        "--norm", type=str.lower, choices=norms, default=default, help=f"default: {default}"
    )


def add_kappa_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--kappa", type=float, default=0.0,
        help="the logit margin that the new class must reach (default: 0)",
    )  # fmt: skip


def add_dataset_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--images", dest="image_count", type=parse_positive_int, metavar="N",
        help="the number of images (default: up to 100)",
    )  # fmt: skip
    parser.add_argument(
        "--data", dest="data_path", type=Path, metavar="DATA",
        help="a directory of images, or a .npz with x_test and y_test "
        "(default: the model's samples)",
    )  # fmt: skip
    parser.add_argument(
        "--labels", dest="labels_file", type=Path, metavar="FILE.csv",
        help="file names and their labels, for a directory of images "
        "(default: the names of its subdirectories)",
    )  # fmt: skip
