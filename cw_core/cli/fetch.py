"""Download models' weights, for use offline.

Weights that are already cached are verified, and downloaded again if they are corrupt.
"""

from argparse import ArgumentParser

from cw_core.cli.options import add_repeatable_model_option
lazy from cw_core.models.downloads import download_file
lazy from cw_core.models.registry import find_cards, load_card


def add_arguments(parser: ArgumentParser) -> None:
    add_repeatable_model_option(parser, "Default: every card whose weights are on the hub.")


def run_command(model_names: list[str]) -> None:
    for card in map(load_card, model_names) if model_names else find_cards()[0].values():
        if card.weights.startswith("hf://"):
            print(f"{card.name}: {download_file(card.weights, verify=True)}")
        elif model_names:
            print(f"{card.name} needs no download.")
