"""The side-by-side comparison of C&W with the baselines."""

from abc import abstractmethod
from collections.abc import Sequence

from cw_core.baselines import PAPER_NAMES
from cw_core.display.quantities import format_duration, format_norm_value
from cw_core.experiments.comparison import ComparisonSetting
from cw_core.experiments.trials import Trial
from cw_core.report import paper_results
from cw_core.report.formatting import TableRows, format_list
from cw_core.report.plotting.chart import Figure, escape_label
from cw_core.report.plotting.galleries import build_image_strip, format_outcome_label
from cw_core.report.trial_report import (
    TrialReport,
    add_reference_column,
    describe_distance,
    format_outcome_columns,
)

ATTACK_DESCRIPTIONS = {
    "l2": "L-BFGS minimises distance plus cross-entropy. PGD-L2 descends the cross-entropy from "
    "random starts within a fixed L2 budget. DeepFool steps to the nearest decision boundary, and "
    "cannot take a target. Choose L∞ for FGSM, BIM, PGD and Square, or L0 for JSMA.",
    "linf": "FGSM takes one step along the sign of the gradient, and BIM takes many small ones. "
    "The paper calls them FGS and IGS. PGD adds random starts. Square uses no gradient: it tries "
    "random squares and reads the logits. Choose L2 for L-BFGS and DeepFool, or L0 for JSMA.",
    "l0": "JSMA saturates the most useful pair of values in each step, judged by the logits "
    "(JSMA-Z) or by the probabilities (JSMA-F). Choose L∞ for FGSM, BIM, PGD and Square, or L2 "
    "for L-BFGS and DeepFool.",
}


class SideBySideReport[Setting](TrialReport[Setting]):
    """Attacks under one norm, with an image and a table row for each."""

    label_column = "attack"
    MAX_IMAGE_SIDE = 175  # in pixels: x′ and δ then fill the first screen

    @abstractmethod
    def format_setting(self, setting: Setting) -> str:
        """Return the label of the attack with that setting."""

    def describe_finding(self) -> str:
        return f"{self.describe_distances(self.trials)}."

    def describe_distances(self, trials: Sequence[Trial[Setting]]) -> str:
        """Return a clause with the distance or the failure of each of `trials`."""
        clauses = [f"{self.format_setting(t.setting)} {describe_distance(t)}" for t in trials]
        measure = "distance" if self.is_single_image else "mean distance"
        return f"{format_list(clauses)} ({measure} in {self.norm_name})"

    def build_figures(self) -> list[Figure]:
        results = [trial.first_result for trial in self.trials]
        titles = [f"<b>{escape_label(self.format_setting(t.setting), 30)}</b>" for t in self.trials]
        captions = list(map(self._format_caption, self.trials))
        return [build_image_strip(results, titles, captions, self.MAX_IMAGE_SIDE)]

    def _format_caption(self, trial: Trial[Setting]) -> str:
        detail = format_duration(trial.seconds) if self.is_single_image else "the first image"
        return f"{format_outcome_label(trial.first_result)}<br>{detail}"

    def build_table(self) -> TableRows:
        is_mean = not self.is_single_image
        return [
            {self.label_column: self.format_setting(trial.setting)}
            | format_outcome_columns(trial.distance.tolist(), trial.first_result.norm, is_mean)
            | {"time": format_duration(trial.seconds)}
            for trial in self.trials
        ]


class ComparisonReport(SideBySideReport[ComparisonSetting]):
    """C&W and the baselines, beside the paper's mean distances."""

    def format_setting(self, setting: ComparisonSetting) -> str:
        is_untargeted_variant = setting.targeted != self.trials[0].setting.targeted
        return f"untargeted {setting.attack}" if is_untargeted_variant else setting.attack

    def describe_finding(self) -> str:
        """Name the strongest attack first. Only attacks with the same goal are ranked."""
        is_targeted = self.trials[0].setting.targeted
        ranked = [trial for trial in self.trials if trial.setting.targeted == is_targeted]
        if len(ranked) == 1 or not (reliable := [t for t in ranked if t.success.all()]):
            return super().describe_finding()
        norm = ranked[0].first_result.norm
        smallest = format_norm_value(min(trial.mean_distance for trial in reliable), norm)
        names = [
            trial.setting.attack
            for trial in reliable
            if format_norm_value(trial.mean_distance, norm) == smallest
        ]
        verb = "finds" if len(names) == 1 else "tie for"
        is_ranking_complete = all(t.success.all() or not t.success.any() for t in ranked)
        scope = "" if is_ranking_complete else " among the attacks that always succeed"
        return (
            f"{format_list(names)} {verb} the smallest perturbation{scope}. "
            f"{super().describe_finding()}"
        )

    def build_notes(self) -> list[str]:
        return [
            "Each attack searches for its smallest perturbation, and is judged on an 8-bit image. "
            "In δ, green is lighter and purple is darker, on a separate scale for each attack."
        ]

    def build_table(self) -> TableRows:
        targeted_case = paper_results.find_case(self.context.model_name, self.context.target_name)
        references = [
            paper_results.get_comparable_reference(
                self.context.model_name,
                PAPER_NAMES.get(trial.setting.attack, trial.setting.attack),
                trial.first_result,
                targeted_case if trial.setting.targeted else "best",
            )
            for trial in self.trials
        ]
        return add_reference_column(
            super().build_table(), references, self.trials[0].first_result.norm
        )
