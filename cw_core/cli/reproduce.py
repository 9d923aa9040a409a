"""Reproduce the paper's tables.

All of them take several hours on two cores. An interrupted table of distances resumes.
"""

from argparse import ArgumentParser
from pathlib import Path

from cw_core.cli.options import parse_positive_int
from cw_core.cli.output import write_with_backup
from cw_core.errors import InputError
from cw_core.files import report_write_errors, validate_writable
lazy from cw_core.evaluation import paper_tables
lazy from cw_core.report import paper_results
lazy from cw_core.report.commands import reproduce
lazy from cw_core.report.export import format_markdown_table
lazy from cw_core.report.formatting import TableRows

TABLE_NAMES = (
    *("mnist", "cifar10", "mnist-distilled", "cifar10-distilled", "imagenet"),
    *("objectives", "linearity", "temperature", "transfer"),
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "table_names", nargs="*", metavar="TABLE",
        help=f"{', '.join(TABLE_NAMES[:-1])} or {TABLE_NAMES[-1]} (default: all)",
    )  # fmt: skip
    parser.add_argument(
        "--out", dest="output_directory", type=Path, default=Path("results"), metavar="DIRECTORY",
        help="default: results",
    )  # fmt: skip
    parser.add_argument(
        "--photos", dest="photo_directory", type=Path, metavar="DIRECTORY",
        help="the images for the ImageNet table (default: the three samples)",
    )  # fmt: skip
    parser.add_argument(
        "--images", dest="max_image_count", type=parse_positive_int, default=1000, metavar="N",
        help="the maximum number of images per table (default: 1000)",
    )  # fmt: skip


def run_command(
    table_names: list[str],
    output_directory: Path,
    photo_directory: Path | None,
    max_image_count: int,
) -> None:
    if unknown := set(table_names) - set(TABLE_NAMES):
        raise InputError(
            f"There is no table {min(unknown)!r}. Choose from: {', '.join(TABLE_NAMES)}."
        )
    with report_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    for name in table_names or TABLE_NAMES:
        validate_writable(output_directory / f"{name}.md")
    config = paper_tables.ReproductionConfig(output_directory, photo_directory, max_image_count)
    for name in table_names or TABLE_NAMES:
        markdown = format_markdown_table(_reproduce_table(name, config))
        write_with_backup(output_directory / f"{name}.md", markdown.encode())
        print(f"## {name}\n\n{markdown}", flush=True)


def _reproduce_table(name: str, config: paper_tables.ReproductionConfig) -> TableRows:
    """Run the measurements of table `name`, and format them."""
    match name:
        case "objectives":
            return reproduce.build_objectives_table(paper_tables.measure_objectives(config))
        case "linearity":
            return reproduce.build_linearity_table(paper_tables.measure_linearity(config))
        case "temperature":
            return reproduce.build_temperature_table(paper_tables.measure_temperatures(config))
        case "transfer":
            victim_names = dict.fromkeys(victim_name for victim_name, _ in paper_results.TRANSFER)
            measurements = paper_tables.measure_transfer(
                config, paper_results.TRANSFER_SOURCE, victim_names, paper_results.TRANSFER_KAPPAS
            )
            return reproduce.build_transfer_table(measurements)
        case _:
            spec = paper_tables.DISTANCE_TABLES[name]
            return reproduce.build_distance_table(paper_tables.measure_distances(config, spec))
