"""Measure an attack over many images.

Reports the success rate and mean distance in the best, average and worst case.
The same command resumes an interrupted run.
"""

from argparse import ArgumentParser
from pathlib import Path

from cw_core.cli.options import (
    add_dataset_options,
    add_defence_option,
    add_kappa_option,
    add_model_option,
    add_reject_class_option,
)
from cw_core.cli.output import print_notes, report_stored_results, validate_results_path
lazy from cw_core.evaluation.attack_runner import evaluate_attack
lazy from cw_core.evaluation.setup import load_evaluation_setup
lazy from cw_core.report.commands.evaluate import build_evaluation_table, describe_counts
lazy from cw_core.report.export import format_markdown_table


def add_arguments(parser: ArgumentParser) -> None:
    add_model_option(parser)
    add_defence_option(parser)
    add_reject_class_option(parser)
    add_kappa_option(parser)
    parser.add_argument(
        "--attack", dest="attack_name", type=str.lower, default="cw-l2", metavar="ATTACK",
        help="cw-l2 (default), cw-l0, cw-linf, fgsm (or fgs), bim (or igs), pgd, pgd-l2, "
        "square, l-bfgs, deepfool, jsma-z or jsma-f",
    )  # fmt: skip
    add_dataset_options(parser)
    parser.add_argument(
        "--out", dest="output_path", type=Path, required=True, metavar="FILE.csv",
        help="the results file, with one row per attack",
    )  # fmt: skip


def run_command(
    model_name: str,
    defences: list[str],
    attack_name: str,
    image_count: int | None,
    output_path: Path,
    data_path: Path | None,
    labels_file: Path | None,
    reject_class_text: str | None,
    kappa: float,
) -> None:
    validate_results_path(output_path)
    setup = load_evaluation_setup(model_name, data_path, defences, labels_file, reject_class_text)
    print_notes(setup.clean_accuracy.summary)
    distances, counts, stored = evaluate_attack(setup, attack_name, image_count, output_path, kappa)
    if distances:
        print(format_markdown_table(build_evaluation_table(distances)))
        if counts:
            print(*describe_counts(counts, setup.samples), sep="\n")
    if stored:
        report_stored_results(stored)
