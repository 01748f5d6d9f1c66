"""The `defeater` command."""

import atexit
import gc
import io
import logging
import os
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from defeater.errors import DefeaterError

# Each is the function of that name in the module of that name, and imports its workflow only when called.
_COMMANDS = "demo init train explore pilot freeze run verify report export bundle stamp judge lab error_rates"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("defeater"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Settle what a sparse-autoencoder feature does: write the study, freeze it, run it, and let anyone verify it.

    Exit codes: 0 done or PASS, 2 bad input, 3 changed since frozen, 4 unfinished, 10 FAIL, 11 INCONCLUSIVE,
    12 INVALID, 13 NOT RUN.
    """


for _name in _COMMANDS.split():
    app.command()(getattr(import_module(f"defeater.cli.{_name}"), _name))


def main() -> None:
    atexit.register(gc.freeze)  # or Python spends half a second on the way out, collecting torch's objects
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write any character, whatever the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("defeater").addHandler(handler)
    try:
        app(prog_name="defeater")
    except DefeaterError as error:
        _stop(str(error), error.exit_code)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _stop(f"{place}{error.strerror or error}.\nMend that and repeat the command. Nothing recorded is lost.", 2)


def _stop(message: str, code: int) -> NoReturn:
    from defeater.reporting.text import literal

    print(*(literal(line).plain for line in message.split("\n")), sep="\n", file=sys.stderr)
    sys.exit(code)
