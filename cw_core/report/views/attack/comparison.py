"""The differences between a pinned attack and the current one."""

from collections.abc import Mapping
from typing import NamedTuple

from cw_core.display.quantities import format_number
from cw_core.engine.result import Result
from cw_core.report.formatting import TableRows, format_list
from cw_core.report.views.attack.result import format_norms


class Setting(NamedTuple):
    text: str
    identity: object = None  # distinguishes two images or masks that have the same `text`


class AttackRecord(NamedTuple):
    """The settings and the outcome of one attack, as text by name."""

    settings: Mapping[str, Setting]
    outcome: Mapping[str, str]


def build_attack_record(settings: Mapping[str, Setting], result: Result) -> AttackRecord:
    outcome = {"outcome": "success" if result.success else "failure"} | format_norms(result)
    return AttackRecord(settings, outcome | {"margin": format_number(float(result.margin))})


def describe_differences(pinned: AttackRecord, current: AttackRecord) -> str:
    """Name every setting that differs, and compare the distances in the current norm."""
    clauses = []
    for name, setting in current.settings.items():
        subject = name if len(name) == 1 else f"the {name}"
        if setting.text != pinned.settings[name].text:
            clauses.append(f"{subject} is {setting.text} instead of {pinned.settings[name].text}")
        elif setting != pinned.settings[name]:
            clauses.append(f"{subject} is different")
    if not clauses:
        return "This attack is pinned. Change a setting to compare the two results."
    norm_name = current.settings["norm"].text
    distance, pinned_distance = current.outcome[norm_name], pinned.outcome[norm_name]
    match current.outcome["outcome"], pinned.outcome["outcome"]:
        case "failure", "failure":
            effect = "Both attacks fail."
        case "failure", _:
            effect = "The attack now fails."
        case _, "failure":
            effect = "The attack now succeeds."
        case _ if distance == pinned_distance:
            effect = f"The {norm_name} distance stays at {distance}."
        case _:
            effect = f"The {norm_name} distance goes from {pinned_distance} to {distance}."
    return f"Compared with the pinned attack, {format_list(clauses)}. {effect}"


def build_difference_table(pinned: AttackRecord, current: AttackRecord) -> TableRows:
    """Return a row for each attack with the columns that differ, or no rows if none does."""
    pinned_cells, current_cells = (
        {name: setting.text for name, setting in record.settings.items()} | dict(record.outcome)
        for record in (pinned, current)
    )
    names = [name for name, text in current_cells.items() if text != pinned_cells[name]]
    return [
        {"attack": label} | {name: cells[name] for name in names}
        for label, cells in (("current", current_cells), ("pinned", pinned_cells))
        if names
    ]
