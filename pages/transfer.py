"""Transferability: adversarial examples of one model, evaluated on another."""

from functools import partial

import streamlit as st

from cw_core.experiments import scales
from cw_core.experiments.sweeps import build_sweep_grid
from cw_core.experiments.transfer import evaluate_transfer, list_victim_models
from cw_core.experiments.trials import Trial
from cw_core.models.registry import find_cards
from cw_core.report.trial_report import ReportContext
from cw_core.report.views.transfer.rates import TransferReport
from cw_core.report.views.transfer.single_image import SingleImageTransferReport
from pages.controls import AttackSettings, ImageSet, confirm_run, select_images
from pages.controls.networks import confirm_download
from pages.jobs import run_job
from pages.jobs.models import LoadedModel, load_shared_model
from pages.rendering import render_text
from pages.shell.layout import run_page
from pages.shell.reports import run_experiment

PAPER_PAIR_PARAMS = {"model": "mnist-half-a", "victim": "mnist-half-b", "images": "30"}
EVALUATION_RULES = (
    "**The paper’s first rule for a defence: use a strong attack.** The failure of a weak attack "
    "shows little.",
    "**Its second: show that high-confidence attacks do not transfer to it.** They need none of "
    "its gradients, so gradient masking cannot stop them.",
)


def render_page(settings: AttackSettings) -> None:
    cards, card = find_cards()[0], settings.loaded_model.card
    victim_names = list_victim_models(card, cards)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        if victim_names:
            widget, options = (
                partial(st.selectbox, width=260),
                {name: name for name in victim_names},
            )
            victim_name = settings.params.render_choice(widget, "Victim network", "victim", options)
            images = select_images(settings)
        st.page_link(
            "pages/transfer.py",
            label="The paper’s setup",
            icon=":material/science:",
            help="Two networks that were trained on different halves of MNIST, on 30 images.",
            query_params=PAPER_PAIR_PARAMS,
        )
    report_container = st.container()
    for column, rule in zip(st.columns(2, border=True), EVALUATION_RULES, strict=True):
        column.markdown(rule)
    with report_container:
        if not victim_names:
            return render_text(
                "Transfer needs a second network with the same input size and classes as "
                f"{card.name}, and there is none."
            )
        if not confirm_download(cards[victim_name]):
            return render_text("Transfer needs the weights of the victim network.")
        return render_transfer(settings, images, load_shared_model(cards[victim_name]))


def render_transfer(settings: AttackSettings, images: ImageSet, victim: LoadedModel) -> None:
    def build_report(trials: list[Trial[float]], context: ReportContext) -> TransferReport:
        transfer_results = {
            trial.setting: [
                run_job(
                    "Classifying with the victim",
                    evaluate_transfer,
                    victim.model,
                    result,
                    zero_kappa,
                    batch.labels,
                )
                for result, zero_kappa, batch in zip(
                    trial.results, trials[0].results, images.batches, strict=False
                )
            ]
            for trial in trials
        }
        report_class = SingleImageTransferReport if len(images) == 1 else TransferReport
        return report_class(trials, context, victim.card.name, transfer_results)

    kappa_values = scales.list_kappa_sweep_values(settings.loaded_model.logit_scale)
    grid = build_sweep_grid(settings.model, "kappa", kappa_values)
    step_count = settings.typical_step_count * len(grid)
    if confirm_run(settings, "the transfer test", step_count, len(images)):
        run_experiment(settings, "transfer", grid, images, build_report)


run_page("transfer", render_page, ("victim", "images"))
