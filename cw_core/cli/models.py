"""List the models, or check some.

Checking loads a model, and measures its accuracy on some of its samples.
"""

from argparse import ArgumentParser

from cw_core.cli.options import add_repeatable_model_option
from cw_core.cli.output import print_notes
lazy from cw_core.evaluation.setup import load_evaluation_setup
lazy from cw_core.models.registry import find_cards


def add_arguments(parser: ArgumentParser) -> None:
    add_repeatable_model_option(parser, "Each is checked.")


def run_command(model_names: list[str]) -> None:
    for setup in map(load_evaluation_setup, model_names):
        card = setup.card
        input_size = "×".join(map(str, card.input_size))
        print(
            f"{card.name} takes {input_size}, has {len(card.classes):,} classes, and normalises by "
            f"mean {list(card.mean)} and std {list(card.std)}."
        )
        print(*setup.samples.notes, setup.clean_accuracy.summary, sep="\n")
    if not model_names:
        cards, errors = find_cards()
        for name, card in cards.items():
            print(f"{name:28} {card.description}")
        print_notes(*errors)
