"""Start the app."""

import json
import os
import tomllib
from argparse import ArgumentParser
from functools import partial

from cw_core.cli.options import add_defence_option, add_repeatable_model_option, parse_positive_int
from cw_core.cli.output import print_notes
from cw_core.locations import APP_ROOT
lazy from cw_core.evaluation.defence_chain import load_defence_chain
lazy from cw_core.evaluation.setup import load_evaluation_setup
lazy from cw_core.launcher import run_streamlit

MAX_PORT = 65535


def add_arguments(parser: ArgumentParser) -> None:
    add_repeatable_model_option(parser, "The app opens on the first.")
    add_defence_option(parser, "It may be repeated. The Defences page offers each.")
    parser.add_argument(
        "--port", type=partial(parse_positive_int, maximum=MAX_PORT),
        help="default: 8501, or the next that is free",
    )  # fmt: skip
    parser.add_argument(
        "--address", help="0.0.0.0 opens it to your whole network, with no password"
    )


def run_command(
    model_names: list[str], defences: list[str], port: int | None, address: str | None
) -> None:
    # Load each defence and model first, so that an error appears at start-up and not in a lecture.
    if defences:
        load_defence_chain(defences)
        os.environ["CW_DEFENCES"] = json.dumps(list(dict.fromkeys(defences)))
    for model_name in model_names:
        _check_model(model_name)
    if address:
        _allow_host(address)
    run_streamlit(model_names, port, address)


def _allow_host(address: str) -> None:
    """Add `address` to `server.allowedHosts`, which otherwise has only localhost and IPv4."""
    config = tomllib.loads((APP_ROOT / ".streamlit" / "config.toml").read_text(encoding="utf-8"))
    hosts = [address, *config["server"]["allowedHosts"]]
    os.environ.setdefault("STREAMLIT_SERVER_ALLOWED_HOSTS", " ".join(hosts))


def _check_model(model_name: str) -> None:
    setup = load_evaluation_setup(model_name)
    print_notes(*setup.samples.notes, setup.clean_accuracy.summary)
