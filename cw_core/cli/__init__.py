"""The `cw-explorer` command.

Each subcommand is a module with `add_arguments` and `run_command`. The module's docstring is its
help text. Slow modules are imported lazily, so that --help is instant.
"""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from cw_core.errors import InputError

COMMANDS = ("app", "attack", "evaluate", "robustness", "reproduce", "train", "models", "fetch")
EXIT_BAD_INPUT, EXIT_INTERRUPTED = 2, 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cw-explorer",
        description="Carlini and Wagner's adversarial attacks. With no command, it starts the app.",
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = str(module.__doc__).splitlines()[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__)
        subparser.set_defaults(run_command=module.run_command)
        module.add_arguments(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand in `arguments` (default: `sys.argv`), and return its exit code."""
    for stream in (sys.stdout, sys.stderr):
        # A Windows pipe's default encoding lacks κ, and a file name need not be valid UTF-8.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    options = vars(_build_parser().parse_args(arguments or ["app"]))
    try:
        # `python -m cw_core` can import a defence from the working directory, so the script must.
        if options.get("defences") and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return options.pop("run_command")(**options) or 0
    except (InputError, OSError) as error:
        print(f"cw-explorer: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print("\ncw-explorer: interrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED
