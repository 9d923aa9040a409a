"""Retrain shipped networks.

Set CW_MODELS to the output directory to use them, after renaming their cards.
"""

from argparse import ArgumentParser
from pathlib import Path

from cw_core.cli.options import parse_positive_int
lazy from cw_core.training import train_model, validate_training_request


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model_names", nargs="+", metavar="NAME", help="such as mnist or cifar10-distilled-100"
    )
    parser.add_argument(
        "--data", dest="data_path", type=Path, metavar="FILE.npz",
        help="x_train, y_train, x_test and y_test (default: download)",
    )  # fmt: skip
    parser.add_argument(
        "--out", dest="output_directory", type=Path, default=Path("models"), metavar="DIRECTORY",
        help="default: models",
    )  # fmt: skip
    parser.add_argument("--epochs", type=parse_positive_int, help="default: the recipe's")


def run_command(
    model_names: list[str], data_path: Path | None, output_directory: Path, epochs: int | None
) -> None:
    for name in model_names:
        validate_training_request(name, output_directory)
    for name in dict.fromkeys(model_names):
        accuracy = train_model(name, output_directory, data_path, epochs)
        print(f"{name}: {accuracy:.2%} accurate, saved in {output_directory}")
