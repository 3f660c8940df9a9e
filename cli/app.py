"""The `isoflop` command. Each command imports its libraries when it runs, to keep start-up short."""

import sys

import typer

from ..core.errors import InputError
from .bench import bench
from .compare import compare
from .fit import fit
from .output import err, show_messages
from .plan import plan
from .run import run
from .size import size
from .train import train

app = typer.Typer(
    help="How big a language model to train, and on how many tokens.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, plan, fit, compare, size, train, bench):
    app.command()(command)


def main(args: list[str] | None = None) -> None:
    show_messages()
    try:
        app(args, prog_name="isoflop")
    except (InputError, OSError) as error:
        err.print(f"Error: {error}", style="red")
        sys.exit(2)
