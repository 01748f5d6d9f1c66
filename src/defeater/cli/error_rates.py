import os
from typing import Annotated

import typer

from defeater.cli.common import AsJson, print_json


def error_rates(
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A world, or a family of them such as steering.")
    ] = None,
    scale: Annotated[float, typer.Option(help="Multiplies the number of trials.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: AsJson = False,
) -> None:
    """Measure the rules' error rates on planted worlds."""
    # The arrays are small, so threads inside one worker would only fight the other workers.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from defeater.reporting.terminal.error_rates import show
    from defeater.workflows.error_rates import error_rates

    (print_json if as_json else show)(error_rates(scale, seed, only or ()))
