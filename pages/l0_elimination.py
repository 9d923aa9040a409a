"""The elimination rounds of the L0 attack."""

from cw_core import attack
from cw_core.experiments.l0_elimination import TYPICAL_DESCENT_COUNT, get_elimination_config
from cw_core.report.formatting import describe_result
from cw_core.report.views.attack.result import describe_solver_run
from cw_core.report.views.l0_elimination import (
    build_elimination_animation,
    describe_elimination_rule,
)
from pages.controls import AttackSettings, View, confirm_run, select_view
from pages.jobs import run_job
from pages.rendering import render_text
from pages.shell.attacks import run_attack
from pages.shell.layout import run_page
from pages.shell.reports import render_linked_chart, render_next_steps
from pages.viewer import ImageViewer

VIEWS = {
    "elimination": View("The paper’s elimination", ignored_controls=("solver",)),
    "attack": View("The Attack page’s solver"),
}


def render_page(settings: AttackSettings) -> None:
    if select_view(settings) == "attack":
        result = run_attack(settings)
        note = describe_solver_run(result)
    else:
        config = get_elimination_config(settings.image.shape)
        if not confirm_run(settings, "the elimination", TYPICAL_DESCENT_COUNT * config.steps):
            return render_text(describe_elimination_rule(config), "note")
        kwargs = settings.attack_kwargs | {"solver": config}
        result = run_job("Eliminating pixels", attack, settings.model, settings.image, **kwargs)
        note = describe_elimination_rule(config)
    if result.success and result.trace[0].rounds:
        figure, frames = build_elimination_animation(result, settings.classes, "rounds")
        ImageViewer("elimination", max_image_width=220).show_player(frames, "Round")
        alt = f"The allowed pixels and their scores in each round. {frames[-1].summary}"
        render_linked_chart(figure, "rounds", frames[-1], alt)
    else:
        render_text(describe_result(result, settings.classes))
    if result.delta.any() or not result.success:
        render_text(note, "note")
    return render_next_steps(settings, [result])


run_page("l0_elimination", render_page, views=VIEWS)
