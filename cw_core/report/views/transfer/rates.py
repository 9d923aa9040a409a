"""The transferability of adversarial examples from one model to another, against κ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cw_core.display import colours
from cw_core.experiments.transfer import TransferResult
from cw_core.report import paper_results
from cw_core.report.formatting import format_list
from cw_core.report.plotting.chart import Chart, Figure, Spec, build_axis, split_span
from cw_core.report.plotting.curves import LINE_WIDTHS, SUCCESS_AXIS, add_curve, add_paper_curve
from cw_core.report.trial_report import TrialReport, format_success_count, is_already_adversarial

# The columns of a `TransferResult`: the attack, and two controls with the same L2 norm.
PERTURBATION_LABELS = ("C&W at κ", "C&W at κ = 0, scaled up", "random noise")
CRITERION_LABELS = {"targeted": "predicts the target", "untargeted": "changes its prediction"}
_CSV_PERTURBATION_NAMES = ("C&W at κ", "κ = 0, scaled up", "random noise")
_CSV_CRITERION_COLUMNS = {"targeted": "gives the target", "untargeted": "changes its answer"}


@dataclass(frozen=True)
class TransferReport(TrialReport[float]):
    """One trial for each κ.

    Only attacks that reach their κ are eligible, and the controls use the same images.
    """

    victim_name: str
    transfer_results: Mapping[float, Sequence[TransferResult]]  # by κ, one for each batch

    @cached_property
    def eligible_results(self) -> dict[float, TransferResult]:
        """The eligible rows of all batches, by κ."""
        eligible_results = {}
        for kappa, batches in self.transfer_results.items():
            merged = TransferResult(*map(torch.cat, zip(*batches, strict=True)))
            eligible_results[kappa] = TransferResult(*(f[merged.is_eligible] for f in merged))
        return eligible_results

    @property
    def eligible_counts(self) -> dict[float, int]:
        return {kappa: len(result.is_eligible) for kappa, result in self.eligible_results.items()}

    @property
    def criteria(self) -> list[str]:
        """The success criteria that apply, the strictest first."""
        is_targeted = self.trials[0].first_result.targets is not None
        return list(CRITERION_LABELS) if is_targeted else ["untargeted"]

    @property
    def is_trivial(self) -> bool:
        return all(is_already_adversarial(result).all() for result in self.trials[0].results)

    def get_success_mask(self, kappa: float, criterion: str) -> Tensor:
        """Return an images×perturbations mask of the eligible images that meet `criterion`."""
        result = self.eligible_results[kappa]
        return result.predicts_target if criterion == "targeted" else result.changes_prediction

    def describe_finding(self) -> str:
        if not any(trial.success_count for trial in self.trials):
            return f"no attack on {self.context.model_name} succeeds, so none can be tested."
        if kappas := [kappa for kappa, count in self.eligible_counts.items() if count]:
            finding = self.describe_transfer(kappas)
        elif self.criteria == ["untargeted"]:
            finding = f"{self.victim_name} is wrong without any attack. Pick another image."
        else:
            finding = (
                f"{self.victim_name} predicts the target without any attack. Pick another target."
            )
        return finding + self._describe_failures()

    def _describe_failures(self) -> str:
        """State at which κ any attack on the source model failed, if one did."""
        if not (failing_trials := [trial for trial in self.trials if not trial.success.all()]):
            return ""
        if self.is_single_image:
            values = format_list([f"{trial.setting:g}" for trial in failing_trials])
            return f" The attack fails to reach κ = {values}."
        counts = [f"{format_success_count(t)} at κ = {t.setting:g}" for t in failing_trials]
        return f" Only attacks that reach their κ count: {format_list(counts)}."

    def describe_transfer(self, kappas: Sequence[float]) -> str:
        """Compare the lowest of `kappas` with the highest of those with most eligible images."""
        criterion, counts = self.criteria[0], self.eligible_counts
        high_kappa = max(kappas, key=lambda kappa: (counts[kappa], kappa))
        rates = [
            f"{int(self.get_success_mask(kappa, criterion)[:, 0].sum())} of {counts[kappa]} "
            f"at κ = {kappa:g}"
            for kappa in dict.fromkeys([kappas[0], high_kappa])
        ]
        return f"{self.victim_name} {CRITERION_LABELS[criterion]} for {', and for '.join(rates)}."

    def build_notes(self) -> list[str]:
        note = (
            f"The source network, {self.context.model_name}, is attacked, and the victim only "
            "classifies the results. Both controls have the same L2 norm as the attack at each κ."
        )
        if any(
            count < trial.success_count
            for count, trial in zip(self.eligible_counts.values(), self.trials, strict=True)
        ):
            note += " An image does not count if it fools the victim without any attack."
        if any(2 * count < len(self.trials[0]) for count in self.eligible_counts.values()):
            note += " A κ at which fewer than half of the images count is not drawn."
        return [note]

    def build_csv_rows(self) -> list[dict[str, object]]:
        trial_rows = zip(super().build_csv_rows(), self.eligible_results, strict=True)
        return [
            row | self._build_transfer_columns(kappa, column)
            for row, kappa in trial_rows
            for column in range(len(PERTURBATION_LABELS))
        ]

    def _build_transfer_columns(self, kappa: float, column: int) -> dict[str, object]:
        l2_norms = self.eligible_results[kappa].l2_norm[:, column]
        success_counts = {
            _CSV_CRITERION_COLUMNS[criterion]: int(
                self.get_success_mask(kappa, criterion)[:, column].sum()
            )
            for criterion in self.criteria
        }
        return {
            "shown to": self.victim_name,
            "change": _CSV_PERTURBATION_NAMES[column],
            "counted": len(l2_norms),
            **success_counts,
            "mean L2": float(f"{l2_norms.mean():.6g}") if len(l2_norms) else None,
        }

    def build_figures(self) -> list[Figure]:
        chart, image_count = Chart(290, top=28), len(self.trials[0])
        kappa_axis, y_axis = self._build_kappa_axis(image_count), SUCCESS_AXIS | build_axis("")
        kappas = [k for k, count in self.eligible_counts.items() if 2 * count >= image_count]
        is_paper_setup = (
            self.context.model_name == paper_results.TRANSFER_SOURCE and "targeted" in self.criteria
        )
        spans = split_span(len(self.criteria), 0.1)
        for criterion, span in zip(self.criteria, spans, strict=True):
            has_legend = criterion == self.criteria[0]
            panel = chart.add_panel(
                kappa_axis, y_axis, f"The victim {CRITERION_LABELS[criterion]}", span
            )
            masks = {kappa: self.get_success_mask(kappa, criterion).float() for kappa in kappas}
            styles = zip(PERTURBATION_LABELS, LINE_WIDTHS, strict=True)
            for column, (label, width) in enumerate(styles):
                rates = {kappa: float(mask[:, column].mean()) for kappa, mask in masks.items()}
                add_curve(panel, rates, colours.SERIES[column], label if has_legend else "", width)
            paper_rates = paper_results.TRANSFER.get((self.victim_name, criterion))
            if paper_rates and is_paper_setup:
                rates = dict(zip(paper_results.TRANSFER_KAPPAS, paper_rates, strict=True))
                add_paper_curve(panel, rates, "the paper" if has_legend else "")
        return [chart.build_figure()]

    def _build_kappa_axis(self, image_count: int) -> Spec:
        """Return the κ axis. A tick shows its eligible count if that is below `image_count`."""
        counts = self.eligible_counts
        labels = [
            f"{kappa:g}<br>{count}/{image_count}" if count < image_count else f"{kappa:g}"
            for kappa, count in counts.items()
        ]
        title = "margin κ on the source network"
        if min(counts.values()) < image_count:
            title += ", and images counted"
        limits = [factor * (max(counts) or 1) for factor in (-0.06, 1.06)]
        return build_axis(title, tickvals=list(counts), ticktext=labels, tickangle=0, range=limits)
