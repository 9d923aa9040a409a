"""The homework notebook's checks accept the solution, and reject wrong answers with a hint."""

import json

import pytest

from cw_core.locations import APP_ROOT
from tests.test_docs import read_code_blocks


def run_notebook(old_text="", new_text=""):
    """Run the notebook with the solution in its answer cells, and return its namespace.

    Args:
        old_text: is replaced by `new_text` in the solution, to make it wrong.
    """
    notebook = json.loads((APP_ROOT / "docs" / "homework.ipynb").read_text(encoding="utf-8"))
    solutions, namespace = iter(read_code_blocks("docs/answers.md", "python")), {}
    for cell in notebook["cells"]:
        if "answer" in cell["metadata"].get("tags", []):
            exec(next(solutions).replace(old_text, new_text), namespace)
        elif cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    return namespace


@pytest.mark.slow
def test_solution_passes_all_checks_and_breaks_the_defence(capsys):
    namespace = run_notebook()
    assert capsys.readouterr().out.count("✓") == 4
    assert namespace["naive_accuracy"] == 1
    assert namespace["adaptive_accuracy"] < 0.2 and namespace["reference_accuracy"] < 0.2


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_hint"),
    [
        ("-torch.inf", "0", "Exclude the target from the max"),
        (".clamp(min=-kappa)", "", "f stops at"),
        ("range(100)", "range(1)", "miss their target"),
    ],
)
def test_wrong_answer_gets_a_hint(old_text, new_text, expected_hint):
    with pytest.raises(AssertionError, match=expected_hint):
        run_notebook(old_text, new_text)
