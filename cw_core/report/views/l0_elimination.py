"""The rounds in which the L0 attack reduces its set of allowed pixels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.attacks.paper.settings import Paper
from cw_core.display import colours
from cw_core.display.quantities import format_count, format_percent
from cw_core.engine.result import Result, Round
from cw_core.report.formatting import describe_result
from cw_core.report.plotting.chart import Chart, Figure, Spec, build_axis, split_span
from cw_core.report.plotting.frames import Frame, FrameImage, subsample_indices
from cw_core.report.plotting.images import create_thumbnail, downsample_perturbation

FROZEN_COLOUR, ALLOWED_COLOUR = "#2a2e35", "#f2f2f2"
SUBSAMPLED_FRAME_COUNT = 14  # limits the data sent to the browser for a large image
MAX_SCORE_POINT_COUNT = 80
MIN_RELATIVE_SCORE = 1e-4  # lower scores, 0 included, are drawn here on the logarithmic axis


def describe_elimination(result: Result) -> str:
    """State the pixel count after elimination, and after any swapping, of a successful attack."""
    rounds, total_count = result.trace[0].rounds, int(_get_initial_mask(result).sum())
    pixel_text = f"{total_count:,} pixels{'' if result.mask is None else ' in the mask'}"
    successes = [r for r in rounds if r.success and not r.swapping]
    smallest = min(successes, key=_count_allowed_pixels, default=None)
    min_count = _count_allowed_pixels(smallest) if smallest else total_count
    summary = f"Elimination cannot rule out any of the {pixel_text}."
    if smallest and min_count < total_count:
        round_text = format_count(smallest.number, "round")
        summary = f"In {round_text}, elimination narrows the {pixel_text} down to {min_count:,}."
    if any(r.swapping and r.success and _count_allowed_pixels(r) < min_count for r in rounds):
        summary += (
            " The fast solver also swaps frozen pixels back in, and then reaches "
            f"{int(result.distance):,}."
        )
    return summary


def describe_elimination_rule(config: Paper) -> str:
    """Describe the paper's algorithm, and how `config` shortens it."""
    return (
        "Each round runs the L2 attack on the allowed pixels, and freezes those with the lowest "
        "score |g·δ|: the gradient g times the perturbation δ. It ends when the L2 attack fails. "
        f"To run live, a descent here has at most {config.steps} steps, and a round freezes at "
        f"least {format_percent(config.least_share)} of the pixels. The paper’s longer run can "
        "end with fewer."
    )


def build_elimination_animation(
    result: Result, class_names: Sequence[str], chart_name: str
) -> tuple[Figure, list[Frame]]:
    """Return the chart of pixel counts and scores, and frames for the rounds and the result."""
    rounds, chart = result.trace[0].rounds, Chart(225, top=28)
    cursor_trace = _add_count_panel(chart, rounds)
    kept_trace, frozen_trace = _add_score_panel(chart)

    def build_score_updates(index: int) -> dict[int, Spec]:
        points = _sample_scores(rounds[index], _find_frozen_pixels(rounds, index))
        return dict(zip((kept_trace, frozen_trace), points, strict=True))

    def build_round_frame(index: int) -> Frame:
        current = rounds[index]
        image = current.image / 255
        images = [
            _build_mask_image(rounds, index),
            _build_score_image(current, "Each pixel’s score |g·δ|"),
            FrameImage(
                downsample_perturbation(image - result.original[0]), "The perturbation δ",
                is_signed=True,
            ),
            FrameImage(create_thumbnail(image), "The image x + δ", is_failure=not current.success),
        ]  # fmt: skip
        pixel_count = _count_allowed_pixels(current)
        cursor = {cursor_trace: {"x": [current.number], "y": [pixel_count]}}
        return Frame(
            images,
            _describe_round(result, index),
            not current.success,
            position_label=f"round {current.number}: {format_count(pixel_count, 'pixel')}",
            trace_updates={chart_name: cursor | build_score_updates(index)},
        )

    round_indices: Sequence[int] = range(len(rounds))
    if size_policy.SUBSAMPLE_L0_ROUNDS.select(result.original.shape):
        round_indices = subsample_indices(len(rounds), SUBSAMPLED_FRAME_COUNT)
    last_success_index = max((i for i, r in enumerate(rounds) if r.success), default=0)
    last_success = rounds[last_success_index]
    cursor = {
        cursor_trace: {"x": [last_success.number], "y": [_count_allowed_pixels(last_success)]}
    }
    result_frame = Frame(
        [
            _build_history_image(result),
            _build_score_image(last_success, f"The scores in round {last_success.number}"),
            FrameImage(result.delta[0], "The perturbation δ", is_signed=True),
            FrameImage(result.adversarial[0], "The adversarial example x′"),
        ],
        f"{describe_elimination(result)} {describe_result(result, class_names)}",
        position_label=f"result: {format_count(int(result.distance), 'pixel')}",
        trace_updates={chart_name: cursor | build_score_updates(last_success_index)},
    )
    return chart.build_figure(), [*map(build_round_frame, round_indices), result_frame]


def _get_initial_mask(result: Result) -> Tensor:
    """Return H×W booleans: the pixels that are allowed before any round."""
    if result.mask is None:
        return torch.ones_like(result.original[0, 0], dtype=torch.bool)
    return result.mask[0]


def _count_allowed_pixels(elimination_round: Round) -> int:
    return int(elimination_round.allowed.sum())


def _find_frozen_pixels(rounds: Sequence[Round], index: int) -> Tensor:
    """Return H×W booleans: the pixels that a successful round allows and the next one does not."""
    current = rounds[index]
    following = rounds[index + 1] if current.success and index + 1 < len(rounds) else current
    return current.allowed & ~following.allowed


def _find_last_success(rounds: Sequence[Round], index: int) -> Round | None:
    """Return the last successful round before `rounds[index]`, if there is one."""
    return next((r for r in reversed(rounds[:index]) if r.success), None)


def _find_swapped_pixels(rounds: Sequence[Round], index: int) -> Tensor:
    """Return H×W booleans: the pixels that a round allows and the last successful one did not."""
    current = rounds[index]
    return current.allowed & ~(_find_last_success(rounds, index) or current).allowed


def _add_count_panel(chart: Chart, rounds: Sequence[Round]) -> int:
    """Plot the allowed pixels against the round, and return the index of the cursor's trace."""

    def get_coordinates(selected: Sequence[Round]) -> tuple[list[int], list[int]]:
        return [r.number for r in selected], list(map(_count_allowed_pixels, selected))

    tick_step = next(step for step in (1, 2, 5, 10, 50, 1000) if rounds[-1].number <= 8 * step)
    panel = chart.add_panel(
        build_axis("round", dtick=tick_step, range=[0.3, rounds[-1].number + 0.7]),
        build_axis("pixels", type="log", dtick=1, tickformat=","),
        "Allowed pixels",
        split_span(2, 0.12)[0],
    )
    panel.add_line(*get_coordinates(rounds), colours.NEUTRAL, 1.5, hoverinfo="skip")
    successes = [r for r in rounds if r.success]
    for label, colour, symbol, selected in (
        ("success", colours.OURS, "circle", [r for r in successes if not r.swapping]),
        ("success with swaps", colours.SUCCESS, "circle", [r for r in successes if r.swapping]),
        ("failure", colours.FAILURE, "x", [r for r in rounds if not r.success]),
    ):
        if selected:
            options = {"name": label, "showlegend": True, "hovertemplate": "%{y} pixels"}
            size = 9 if len(rounds) < 40 else 5
            panel.add_markers(*get_coordinates(selected), colour, size, symbol, **options)
    return panel.add_markers([], [], colours.TARGET, 17, "circle-open", hoverinfo="skip")


def _add_score_panel(chart: Chart) -> tuple[int, int]:
    """Add the panel of one round's scores, and return the traces of kept and of frozen pixels."""
    panel = chart.add_panel(
        build_axis("allowed pixels, lowest score first", tickformat=".0%", range=[-0.02, 1.02]),
        build_axis(
            "",
            type="log",
            range=[-4.3, 0.3],
            tickvals=[MIN_RELATIVE_SCORE, 0.01, 1],
            ticktext=[f"≤{format(MIN_RELATIVE_SCORE, '.2%')}", "1%", "100%"],
        ),
        "Scores, relative to the highest",
        split_span(2, 0.12)[1],
    )
    kept_trace, frozen_trace = (
        panel.add_markers([], [], colour, 8, "square", name=name, showlegend=True, hoverinfo="skip")
        for name, colour in (("kept", colours.NEUTRAL), ("frozen next", colours.FAILURE))
    )
    return kept_trace, frozen_trace


def _sample_scores(current: Round, is_frozen: Tensor) -> list[Spec]:
    """Return the x (quantile) and y (relative score) of the kept pixels, and of the frozen ones."""
    scores, order = current.score[current.allowed].sort(stable=True)
    ranks = torch.tensor(subsample_indices(len(scores), MAX_SCORE_POINT_COUNT))
    quantiles = (ranks + 0.5) / len(scores)
    relative_scores = (scores[ranks] / scores[-1].clamp(min=1e-30)).clamp(min=MIN_RELATIVE_SCORE)
    is_frozen = is_frozen[current.allowed][order][ranks]
    return [
        {
            axis: [float(f"{value:.3g}") for value in values[is_selected].tolist()]
            for axis, values in (("x", quantiles), ("y", relative_scores))
        }
        for is_selected in (~is_frozen, is_frozen)
    ]


def _parse_colour(colour: str) -> Tensor:
    """Return the CSS colour #rrggbb as a 3×1×1 tensor in [0, 1]."""
    return torch.tensor(list(bytes.fromhex(colour[1:]))).view(3, 1, 1) / 255


def _build_mask_image(rounds: Sequence[Round], index: int) -> FrameImage:
    """Colour each pixel by its state in one round.

    The image has full resolution, since downsampling would exaggerate the allowed fraction.
    """
    image, legend = _parse_colour(FROZEN_COLOUR), []
    for pixels, colour, text in (
        (rounds[index].allowed, ALLOWED_COLOUR, "White: allowed."),
        (_find_swapped_pixels(rounds, index), colours.SUCCESS, "Green: swapped in."),
        (_find_frozen_pixels(rounds, index), colours.FAILURE, "Pink: frozen next."),
    ):
        image = torch.where(pixels, _parse_colour(colour), image)
        legend += [text] if pixels.any() else []
    return FrameImage(image, "The allowed pixels", caption=" ".join(legend))


def _build_score_image(current: Round, title: str) -> FrameImage:
    score = current.score.where(current.allowed, 0)[None]
    caption = "Darker pixels contribute more."
    return FrameImage(score / score.max().clamp(min=1e-30), title, caption=caption, is_signed=True)


def _build_history_image(result: Result) -> FrameImage:
    """Shade each pixel by the number of successful rounds that allow it, and mark those of δ."""
    masks = [_get_initial_mask(result), *(r.allowed for r in result.trace[0].rounds if r.success)]
    fractions = torch.stack(masks).float().mean(0)
    image = _parse_colour(FROZEN_COLOUR).lerp(_parse_colour(ALLOWED_COLOUR), fractions)
    return FrameImage(
        torch.where(result.delta[0].any(0), _parse_colour(colours.TARGET), image),
        "Darker pixels were frozen earlier",
        caption="Orange pixels change in x′.",
    )


def _describe_round(result: Result, index: int) -> str:
    """Describe the set of allowed pixels of one round, its outcome, and what it freezes."""
    rounds = result.trace[0].rounds
    current, sentences = rounds[index], []
    if (last_success := _find_last_success(rounds, index)) and not rounds[index - 1].success:
        sentences.append(f"The solver resumes from round {last_success.number}, its last success.")
    if current.allowed.equal(_get_initial_mask(result)):
        sentences.append(f"Every pixel{'' if result.mask is None else ' in the mask'} is allowed.")
    if swapped_count := int(_find_swapped_pixels(rounds, index).sum()):
        sentences.append(f"The solver swaps {format_count(swapped_count, 'pixel')} back in.")
    pixel_text = format_count(_count_allowed_pixels(current), "pixel")
    sentences.append(f"The attack {'succeeds' if current.success else 'fails'} with {pixel_text}.")
    if frozen_count := int(_find_frozen_pixels(rounds, index).sum()):
        following = rounds[index + 1]
        if following.number > current.number + 1:  # the trace omits rounds of a long run
            sentences.append(f"By round {following.number}, {frozen_count:,} of them are frozen.")
        elif following.swapping:
            sentences.append(f"It then freezes {frozen_count:,} of them.")
        else:
            sentences.append(f"It then freezes the {frozen_count:,} with the lowest score.")
    return " ".join(sentences)
