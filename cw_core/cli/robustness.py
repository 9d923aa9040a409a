"""Measure models' robust accuracy at every ε.

Writes a row for each image, and plots the curves. The same command resumes an interrupted run.
"""

import reprlib
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from cw_core.cli.options import (
    MAX_NUMBER,
    add_dataset_options,
    add_defence_option,
    add_norm_option,
    add_reject_class_option,
    add_repeatable_model_option,
)
from cw_core.cli.output import (
    print_notes,
    report_stored_results,
    validate_distinct_paths,
    validate_results_path,
    write_with_backup,
)
from cw_core.display.figure_files import encode_figure, get_figure_format, is_unedited_figure
from cw_core.display.quantities import parse_fraction
from cw_core.errors import InputError
from cw_core.files import validate_writable
from cw_core.size_policy import USUAL_EPSILONS
lazy from cw_core.engine.problem import Norm
lazy from cw_core.evaluation.epsilons import validate_epsilons
lazy from cw_core.evaluation.examples import attack_examples
lazy from cw_core.evaluation.robustness_rows import ThreatModel
lazy from cw_core.evaluation.robustness_runner import evaluate_robustness
lazy from cw_core.evaluation.setup import load_evaluation_setup
lazy from cw_core.report.commands.robustness import (
    NamedEvaluations,
    build_accuracy_table,
    create_accuracy_painter,
    create_examples_painter,
    describe_accuracy_table,
    describe_evaluation,
    format_latex_accuracy_table,
    name_evaluations,
)
lazy from cw_core.report.export import format_markdown_table


def _parse_epsilon(text: str) -> float:
    if 0 <= (value := parse_fraction(text)) <= MAX_NUMBER:
        return value
    raise ArgumentTypeError(
        f"must be a number from 0 to {MAX_NUMBER:,}, such as 0.3 or 8/255, got {reprlib.repr(text)}"
    )


def _validate_epsilon(text: str) -> str:
    """Return `text` unchanged, because the table's header shows ε as the user typed it."""
    _parse_epsilon(text)
    return text


def add_arguments(parser: ArgumentParser) -> None:
    add_repeatable_model_option(parser, "Default: mnist.")
    add_defence_option(parser)
    add_reject_class_option(parser)
    add_norm_option(parser, "linf")
    parser.add_argument(
        "--quantize", action="store_true",
        help="allow only 8-bit adversarial images (default: real-valued pixels in [0, 1])",
    )  # fmt: skip
    parser.add_argument(
        "--eps", dest="epsilon_texts", type=_validate_epsilon, nargs="+", action="extend",
        metavar="ε",
        help="the perturbation budgets for the table, such as 0.3 or 8/255 "
        "(default: three usual values)",
    )  # fmt: skip
    add_dataset_options(parser)
    parser.add_argument(
        "--out", dest="output_path", type=Path, metavar="FILE.csv",
        help="the results file, with one row per model and image (default: robustness-NORM.csv)",
    )  # fmt: skip
    parser.add_argument(
        "--plot", dest="plot_path", type=Path, metavar="FILE",
        help="the plot of accuracy against ε: .svg, .pdf or .png (default: as --out, with .svg)",
    )  # fmt: skip
    parser.add_argument(
        "--examples", dest="examples_path", type=Path, metavar="FILE",
        help="also save x + δ = x′ for three images of each model: .png, .svg or .pdf",
    )  # fmt: skip
    parser.add_argument(
        "--latex", dest="latex_path", type=Path, metavar="FILE.tex",
        help="also save the table as a LaTeX tabular",
    )  # fmt: skip


def run_command(
    model_names: list[str],
    defences: list[str],
    reject_class_text: str | None,
    norm: Norm,
    quantize: bool,
    epsilon_texts: list[str] | None,
    image_count: int | None,
    data_path: Path | None,
    labels_file: Path | None,
    output_path: Path | None,
    plot_path: Path | None,
    examples_path: Path | None,
    latex_path: Path | None,
) -> None:
    output_path = output_path or Path(f"robustness-{norm}.csv")
    validate_results_path(output_path)
    plot_path = plot_path or output_path.with_suffix(".svg")
    plot_format = get_figure_format(plot_path, "--plot")
    if examples_path:
        get_figure_format(examples_path, "--examples")
    if latex_path and latex_path.suffix.lower() != ".tex":
        raise InputError(f"--latex must end in .tex, got {latex_path}.")
    report_paths = {"--plot": plot_path, "--examples": examples_path, "--latex": latex_path}
    validate_distinct_paths({"--out": output_path} | report_paths)
    for text in epsilon_texts or ():
        if norm == "linf" and _parse_epsilon(text) > 1:
            raise InputError(
                f"--eps must be from 0 to 1 under L∞, got {text}. Did you mean {text}/255?"
            )
    for path in filter(None, report_paths.values()):
        validate_writable(path)

    unique_names = dict.fromkeys(model_names or ["mnist"])
    setups = [
        load_evaluation_setup(name, data_path, defences, labels_file, reject_class_text)
        for name in unique_names
    ]
    print_notes(*(setup.clean_accuracy.summary for setup in setups))
    eps = [_parse_epsilon(text) for text in epsilon_texts] if epsilon_texts else None
    threat_model = ThreatModel(norm, quantize, validate_epsilons(eps))
    evaluations, stored = evaluate_robustness(setups, threat_model, image_count, output_path)
    if evaluations:
        default_texts = USUAL_EPSILONS.select(setups[0].card.input_size)[norm]
        epsilons = {text: _parse_epsilon(text) for text in epsilon_texts or default_texts}
        named = name_evaluations(evaluations)
        print(format_markdown_table(build_accuracy_table(named, epsilons)))
        print(describe_accuracy_table(named))
        for name, evaluation in named.items():
            print(*describe_evaluation(name, evaluation), sep="\n")
        plot = encode_figure(create_accuracy_painter(named, epsilons), plot_format)
        write_with_backup(plot_path, plot, is_disposable=is_unedited_figure)
        print(f"The rows are in {output_path}, and the plot in {plot_path}.")
        if latex_path:
            write_with_backup(latex_path, format_latex_accuracy_table(named, epsilons).encode())
            print(f"The table is in {latex_path}.")
        if examples_path:
            _write_examples(named, norm, image_count, examples_path)
    if stored:
        report_stored_results(stored)


def _write_examples(
    evaluations: NamedEvaluations, norm: Norm, image_count: int | None, path: Path
) -> None:
    examples = {
        name: attack_examples(evaluation.setup, norm, image_count)
        for name, evaluation in evaluations.items()
    }
    for name, results in examples.items():
        if not results:
            print(f"{name}: no image is classified correctly, so there is no example to save.")
    if any(examples.values()):
        figure = encode_figure(create_examples_painter(examples), get_figure_format(path))
        write_with_backup(path, figure)
        print(f"The examples are in {path}.")
