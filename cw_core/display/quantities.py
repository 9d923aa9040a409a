"""Format numbers as plain text. Each quantity has one format."""

import math
from typing import SupportsFloat

NORM_NAMES = {"l2": "L2", "l0": "L0", "linf": "L∞"}
LEVEL_COUNT = 255  # L∞ distances are written as multiples of 1/255, the 8-bit quantisation step


def format_number(value: float) -> str:
    """Format `value` to three significant figures, or as an integer from 100 to 10⁶.

    NaN and infinity give a dash.
    """
    if not math.isfinite(value):
        return "–"
    text = f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e").replace("-", "−")


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage. Only exactly 0 and 1 give 0% and 100%."""
    if 0 < fraction < 0.001 or 0.999 < fraction < 1:
        return "<0.1%" if fraction < 0.5 else ">99.9%"
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_with_interval(fraction: float, interval: tuple[float, float]) -> str:
    """Format `fraction` and its confidence interval as in "75% (30.1% to 95.4%)"."""
    lower, upper = map(format_percent, interval)
    return f"{format_percent(fraction)} ({lower} to {upper})"


def format_probability(probability: SupportsFloat) -> str:
    """Format a softmax output, never as 0% or 100%: it reaches those only by rounding."""
    return format_percent(min(max(float(probability), 1e-9), 1 - 1e-9))


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.2g} s" if seconds < 99 else f"{seconds / 60:.0f} min"


def format_count(count: float, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural, as in "3 pixels"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_norm_value(distance: float, norm: str, with_decimal: bool = False) -> str:
    """Format a distance or an ε without the name of its norm: "1.76", "16" or "54/255".

    Args:
        distance: in pixels under L0, and otherwise for values in [0, 1]. NaN gives a dash.
        norm: a key of `NORM_NAMES`.
        with_decimal: whether an L∞ value is followed by its decimal, as in "54/255 (0.212)".
    """
    if norm != "linf" or not math.isfinite(distance):
        return format_number(distance)
    fraction = f"{format_number(LEVEL_COUNT * distance)}/{LEVEL_COUNT}"
    return f"{fraction} ({format_number(distance)})" if with_decimal else fraction


def format_distance(distance: float, norm: str, with_decimal: bool = False) -> str:
    """Return `format_norm_value` with its unit: "L2 = 1.76", "16 pixels" or "L∞ = 54/255"."""
    value = format_norm_value(distance, norm, with_decimal)
    if norm == "l0":
        return f"{value} pixel{'' if distance == 1 else 's'}"
    return f"{NORM_NAMES[norm]} = {value}"


def parse_fraction(text: str) -> float:
    """Return the value of a decimal or of a fraction such as "8/255", or NaN if it is neither.

    Unlike Fraction, float bounds the exponent, so no text takes long to parse.
    """
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except ValueError, ZeroDivisionError:
        return math.nan
