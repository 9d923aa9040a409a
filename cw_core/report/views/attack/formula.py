"""The attack's objective in LaTeX, evaluated at one result."""

import math

from cw_core.engine.result import Result
from cw_core.experiments.targets import get_source_and_target


def format_objective_latex(result: Result) -> list[str]:
    """Return two LaTeX lines, both evaluated at x′: the minimised loss, and the definition of f."""
    logits, source_class = result.logits[0], get_source_and_target(result)[0]
    margin, kappa = float(result.margin), float(result.kappa)
    if result.targets is None:
        symbolic_difference = r"Z_{\text{source}} - \max_{i \ne \text{source}} Z_i"
        first_logit = float(logits[source_class])
    else:
        symbolic_difference = r"\max_{i \ne t} Z_i - Z_t"
        first_logit = float(logits[int(result.targets)]) - margin
    second_logit, f = first_logit + margin, max(-margin, -kappa)
    sign = "-" if second_logit >= 0 else "+"
    difference = f"{_format_latex(first_logit)} {sign} {_format_latex(abs(second_logit))}"
    return [
        rf"\text{{minimise}} \;\; {_format_loss(result, f)}",
        rf"f = \max\big({symbolic_difference},\, -\kappa\big) = \max({difference},\, "
        rf"{_format_latex(-kappa)}) = {_format_latex(f)}",
    ]


def _format_loss(result: Result, f: float) -> str:
    """Return the loss that the solver minimised or, if it has no c, the constrained problem."""
    c, is_paper_solver = float(result.c), result.solver != "fast"
    weighted_f = rf"{_format_latex(c)} \cdot ({_format_latex(f)})"
    if math.isfinite(c) and result.norm == "linf" and is_paper_solver:
        tau = float(result.trace[0].tau[-1])
        penalty = float((result.delta.abs() - tau).relu().sum())
        return (
            rf"c \cdot f + \sum_i (|\delta_i| - \tau)^+ = {weighted_f} + {_format_latex(penalty)} "
            rf"= {_format_latex(c * f + penalty)} \quad \text{{at the last }} \tau = "
            f"{_format_latex(tau)}"
        )
    if math.isfinite(c) and (result.norm == "l2" or is_paper_solver):
        squared_norm = float((result.delta**2).sum())
        suffix = r"\quad \text{on ever fewer pixels}" if result.norm == "l0" else ""
        return (
            rf"\|\delta\|_2^2 + c \cdot f = {_format_latex(squared_norm)} + {weighted_f} = "
            rf"{_format_latex(squared_norm + c * f)}{suffix}"
        )
    subscript = {"l2": "2", "l0": "0", "linf": r"\infty"}[result.norm]
    distance = _format_latex(float(result.compute_distances()[result.norm]))
    return rf"\|\delta\|_{subscript} = {distance} \quad \text{{subject to }} f = -\kappa"


def _format_latex(value: float) -> str:
    """Return `value` in LaTeX, to four significant figures."""
    mantissa, _, exponent = f"{value + 0.0:.4g}".partition("e")  # + 0.0 turns −0 into 0
    return rf"{mantissa} \times 10^{{{int(exponent)}}}" if exponent else mantissa
