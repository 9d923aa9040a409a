"""The Distillation page, checked against the students."""

import pytest

from cw_core.baselines import baseline
from cw_core.experiments import distillation


@pytest.mark.parametrize(
    "name",
    [
        "DeepFool",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("L-BFGS", "BIM", "JSMA")),
    ],
)
def test_baseline_fails_on_distilled_model_only_through_softmax(open_report, monkeypatch, name):
    """The paper reports that JSMA-Z fails too. On the bundled student it succeeds."""
    monkeypatch.setattr(distillation, "BASELINE_NAMES", [name])
    monkeypatch.setattr(distillation, "NORMS", ["l2"])
    page, report = open_report("distillation", "model=mnist-half-a&image=0&target=3&view=earlier")
    assert "this view uses mnist" in page.get_text("notice")
    trials = {trial.setting.route: trial for trial in report.trials if trial.setting.attack == name}
    assert [trials[source].success_count for source in ("softmax", "logits")] == [0, 1]
    is_outlier = bool(trials["divided"].distance > 3 * trials["logits"].distance)
    assert page.table[name][1].endswith("outlier") == is_outlier
    valid_count = trials["divided"].success_count - is_outlier
    assert "0 of 1 earlier attacks on mnist-distilled-100" in page.get_text()
    assert f"through softmax, {valid_count} once" in page.get_text()


@pytest.mark.parametrize("name", ["FGSM", "BIM"])
def test_untargeted_baseline_succeeds_only_on_logits(load_cached_model, digits, name):
    student = load_cached_model("mnist-distilled-100")
    for output in ("logits", "probabilities"):
        assert baseline(name, student, digits[:1], output=output).success == (output == "logits")


def test_probability_is_exactly_one_only_if_all_others_are_zero(open_page):
    frames = open_page("distillation", "image=0&target=3").viewers["softmax"]["frames"]
    traces = [trace for frame in frames for trace in frame["trace_updates"]["saturation"].values()]
    columns = [" ".join(trace["text"]) for trace in traces if "text" in trace]
    assert {column.count("exactly 0") for column in columns if "exactly 1" in column} == {9}
