"""The effect of a fixed c, compared with the attack that adjusts c on the same problem."""

from cw_core.display.quantities import format_count, format_distance, format_number
from cw_core.engine.result import Result

# f dominates the loss above this multiple of the c at which a linear model's attack just succeeds.
DOMINANT_C_FACTOR = 8
# A descent has not converged if its last quarter gained more than this fraction of the margin
# that it still lacks.
MIN_MARGIN_GAIN_FRACTION = 0.05


def describe_fixed_c(fixed_result: Result, automatic_result: Result, c: float) -> str:
    """Return a sentence that explains the outcome of an attack at a fixed c.

    Args:
        fixed_result: the attack on one image at `c`.
        automatic_result: the same attack with c chosen by the solver.
        c: the weight of f in the loss of `fixed_result`.
    """
    c_text, norm = f"c = {format_number(c)}", fixed_result.norm
    if fixed_result.success and not fixed_result.delta.any():
        return "c has no effect, because the image already has the required margin."
    if not automatic_result.success:
        return f"With c set to auto, the attack {'' if fixed_result.success else 'also '}fails."
    reference = format_distance(float(automatic_result.distance), norm)
    is_f_dominant = _is_f_dominant(c, automatic_result)
    if not fixed_result.success:
        if _is_margin_improving(fixed_result):
            step_text = format_count(fixed_result.trace[0].steps, "step")
            cause = f"the margin was still rising when the descent stopped after {step_text}"
        elif is_f_dominant or norm == "linf":  # the first L∞ descent has no distance penalty
            cause = "the descent has stalled, although the distance term does not restrain it"
        else:
            cause = "the distance outweighs f, so the descent converges short of the goal"
            final_distance = float(fixed_result.trace[0].distance[-1])
            shown_distance = float(fixed_result.delta.norm())
            if norm == "l2" and abs(shown_distance - final_distance) > 0.1 * shown_distance:
                cause += (
                    f", at {format_distance(final_distance, norm)}. The image above is its iterate "
                    f"with the largest margin, at {format_distance(shown_distance, norm)}"
                )
        return f"With {c_text}, {cause}. With c set to auto, it succeeds at {reference}."
    relative_excess = float(fixed_result.distance / automatic_result.distance) - 1
    if relative_excess < 0.1:
        return f"{c_text} suits this image. With c set to auto, the attack reaches {reference}."
    comparison = f"{relative_excess:.0%} further from x than with c set to auto ({reference})"
    if norm == "l2":
        if is_f_dominant:
            return f"{c_text} is too large: f outweighs the distance, and x′ ends {comparison}."
        return f"{c_text} succeeds, but after so few steps x′ is {comparison}."
    constraint = "smaller set of pixels" if norm == "l0" else "smaller τ"
    remedy = "The paper would now double c and try again"
    if is_f_dominant:
        remedy = "A larger c would not help, because f already outweighs the distance"
    return (
        f"The search stopped early, with x′ {comparison}. "
        f"With {c_text}, the descent failed on the next {constraint}. {remedy}."
    )


def _is_f_dominant(c: float, automatic_result: Result) -> bool:
    """Return whether c·f outweighs the distance term by more than `DOMINANT_C_FACTOR`.

    On a linear model, the slopes of the two terms along δ cancel where c times the margin gain
    equals `distance_slope`.
    """
    delta = automatic_result.delta
    initial_margin = float(automatic_result.trace[0].margin[:1].sum())
    margin_gain = float(automatic_result.margin) - initial_margin
    distance_slope = delta.abs().sum() if automatic_result.norm == "linf" else 2 * (delta**2).sum()
    return c * margin_gain > DOMINANT_C_FACTOR * float(distance_slope)


def _is_margin_improving(result: Result) -> bool:
    best_margins = result.trace[0].margin.cummax(0).values
    last_quarter_gain = best_margins[-1] - best_margins[3 * len(best_margins) // 4]
    margin_deficit = result.kappa - best_margins[-1]
    return bool(last_quarter_gain > MIN_MARGIN_GAIN_FRACTION * margin_deficit)
