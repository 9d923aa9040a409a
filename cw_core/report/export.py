"""Export results as CSV, Markdown, LaTeX, NumPy arrays, or the Python code of an attack."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cw_core.engine.mask_text import encode_mask
from cw_core.engine.result import Result
from cw_core.evaluation.results_file import escape_formula

_SNIPPET_TEMPLATE = """\
try:
    {imports}
except ModuleNotFoundError as error:
    raise SystemExit(f"{{error}}. Run `pip install .` in C&W Explorer's directory first.")

model = load_model({model})
x = {image}
result = {call}
print("success:", result.success.item(), "distance:", result.distance.item())
print("class:", result.original_logits.argmax().item(), "to", result.logits.argmax().item())
"""
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"[": "{[}", "*": "{*}"}  # at the start of a row, the preceding \\ would consume these
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"–": "--", "≤": r"$\leq$", "∞": r"$_\infty$"}
)


class BatchPosition(NamedTuple):
    """The position of an attack in a batch that repeats one image and varies one argument."""

    argument: str  # the name of the parameter of `attack` that varies
    values: Sequence[float]  # its value in each row of the batch
    row_index: int


def format_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Return `rows` as CSV text, with the keys of the first row as the header."""
    buffer = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(buffer).writerows(map(escape_formula, line) for line in lines)
    return buffer.getvalue()


def format_markdown_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Return `rows` as a Markdown table, with the keys of the first row as the header."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(map(str, row.values())) for row in rows)]
    escaped = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def format_latex_table(rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    """Return a booktabs `tabular` of `rows`, whose first is the header. All text is escaped."""
    column_count = len(rows[0])
    header, *body = (
        " & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\" for row in rows
    )
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{l{'r' * (column_count - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        *(
            rf"\multicolumn{{{column_count}}}{{l}}"
            rf"{{\footnotesize {note.translate(_LATEX_ESCAPES)}}} \\"
            for note in notes
        ),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def encode_npz(result: Result) -> bytes:
    """Return a compressed .npz file with the tensor fields, δ, norm and solver of `result`."""
    fields = {**vars(result), "delta": result.delta}
    arrays = {
        name: value.cpu().numpy() for name, value in fields.items() if isinstance(value, Tensor)
    }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, norm=result.norm, solver=result.solver, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def build_python_snippet(
    model_name: str,
    sample_index: int | None,
    arguments: Mapping[str, object],
    batch: BatchPosition | None = None,
    use_single_thread: bool = False,
) -> str:
    """Return a script that reproduces an attack, and imports only stable names.

    Args:
        model_name: the argument of `load_model`.
        sample_index: the index of the image in the model's samples, or None to read x.png.
        arguments: the keyword arguments of `attack`. A mask is written in its text form.
        batch: the batch in which the attack ran, which the script repeats in full.
        use_single_thread: whether the script limits torch to one thread, as the app did.
    """
    reader_name, image_code = "read_image", f'read_image("x.png", {model_name!r})'
    if sample_index is not None:
        reader_name = "load_samples"
        image_code = f"load_samples({model_name!r})[0][{sample_index}:{sample_index + 1}]"
    import_lines = [f"from cw_core import attack, load_model, {reader_name}"]
    if use_single_thread:
        import_lines.append("import torch; torch.set_num_threads(1)  # as the app did")

    literals = {name: repr(value) for name, value in arguments.items()}
    if isinstance(mask := arguments.get("mask"), Tensor):
        literals["mask"] = f'"{encode_mask(mask)}"'
    batch_code, subscript = "x", ""
    if batch:
        literals[batch.argument] = repr(list(batch.values))
        batch_code, subscript = f"x.repeat({len(batch.values)}, 1, 1, 1)", f"[{batch.row_index}]"
    keywords = ", ".join(f"{name}={literal}" for name, literal in literals.items())
    return _SNIPPET_TEMPLATE.format(
        imports="\n    ".join(import_lines),
        model=repr(model_name),
        image=image_code,
        call=f"attack(model, {batch_code}, {keywords}){subscript}",
    )
