"""The adversarial examples of one image at each κ, with both networks' predictions."""

from collections.abc import Sequence

from torch import Tensor

from cw_core.display import colours
from cw_core.experiments.targets import get_source_and_target
from cw_core.report.formatting import TableRows, format_class, format_list
from cw_core.report.plotting.chart import Chart, Figure, format_coloured_text, split_span
from cw_core.report.plotting.galleries import FIGURE_WIDTH, format_outcome_label, wrap_label
from cw_core.report.plotting.images import add_png, create_thumbnail
from cw_core.report.views.transfer.rates import PERTURBATION_LABELS, TransferReport

LINE_HEIGHT = 20  # of a caption, in pixels


class SingleImageTransferReport(TransferReport):
    """Shows images and predictions, since a rate over one image is only ever 0% or 100%."""

    def describe_transfer(self, kappas: Sequence[float]) -> str:
        criterion = self.criteria[0]
        values = [f"{k:g}" for k in kappas if self.get_success_mask(k, criterion)[0, 0]]
        outcome = "changes its prediction"
        if criterion == "targeted":
            target_class = get_source_and_target(self.trials[0].first_result)[1]
            outcome = f"predicts {format_class(self.context.class_names, target_class)}"
        subject = f"the attack on {self.context.model_name}"
        if not values:
            return f"{subject} does not transfer: {self.victim_name} never {outcome}."
        return f"{subject} transfers: {self.victim_name} {outcome} at κ = {format_list(values)}."

    def build_notes(self) -> list[str]:
        return [
            f"The source network, {self.context.model_name}, is attacked, and the victim only "
            "classifies the result. The table’s last two rows are controls with the same L2 norm. "
            "Choose 10 images to measure a transfer rate."
        ]

    def build_figures(self) -> list[Figure]:
        first_result, first_transfer = (
            self.results[0],
            self.transfer_results[self.trials[0].setting][0],
        )
        columns = [
            (
                "Original x<br> ",
                first_result.original[0],
                self._format_predictions(
                    first_result.original_logits, first_transfer.clean_prediction
                ),
            )
        ]
        for trial in self.trials:
            result, transfer = trial.first_result, self.transfer_results[trial.setting][0]
            title = f"<b>κ = {trial.setting:g}</b><br>{format_outcome_label(result)}"
            caption = self._format_predictions(result.logits, transfer.predictions[0, 0])
            columns.append((title, result.adversarial[0], caption))
        column_count = len(self.transfer_results) + 1
        line_count = 1 + max(caption.count("<br>") for *_, caption in columns)
        top_margin, bottom_margin = (8 + LINE_HEIGHT * count for count in (2, line_count))
        image_side = min(160, FIGURE_WIDTH // column_count)
        chart = Chart(image_side + top_margin + bottom_margin, top_margin, bottom_margin)
        for (title, image, caption), span in zip(
            columns, split_span(column_count, 0.01), strict=True
        ):
            panel = chart.add_image_panel(title, span)
            add_png(panel, create_thumbnail(image))
            panel.add_caption(caption, below=True, size=15)
        return [chart.build_figure()]

    def _format_predictions(self, source_logits: Tensor, victim_prediction: Tensor) -> str:
        """Return Plotly markup for the source network's prediction above the victim's."""
        source_and_target = get_source_and_target(self.trials[0].first_result)

        def format_prediction(class_index: int) -> str:
            label = wrap_label(format_class(self.context.class_names, class_index), 12)
            return format_coloured_text(
                label, colours.get_class_colour(class_index, *source_and_target)
            )

        return (
            f"Source: {format_prediction(int(source_logits.argmax()))}<br>"
            f"Victim: {format_prediction(int(victim_prediction))}"
        )

    def build_table(self) -> TableRows:
        """Return the victim's prediction for each perturbation, at each κ that was reached."""
        return [
            {"the victim’s prediction for": label}
            | {
                f"κ = {trial.setting:g}": format_class(
                    self.context.class_names,
                    int(self.transfer_results[trial.setting][0].predictions[0, column]),
                )
                if trial.success_count
                else "attack failed"
                for trial in self.trials
            }
            for column, label in enumerate(PERTURBATION_LABELS)
        ]
