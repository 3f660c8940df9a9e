"""The recommendation that ends `isoflop fit` and `isoflop run`."""

from typing import TYPE_CHECKING

from ..core.quantities import format_count, format_flops
from .output import out, print_indented

if TYPE_CHECKING:
    from ..core.analysis import Analysis


def print_advice(analysis: "Analysis") -> None:
    """The size for a budget beyond the largest run. Prints nothing where no fit supports one."""
    from ..core.sizing.advice import advise
    from ..core.sizing.words import build_text, format_loss

    if not (advice := advise(analysis)):
        return
    out.print()
    corpus = f", with {format_count(advice.unique_tokens)} unique tokens" if advice.unique_tokens else ""
    heading = f"For {format_flops(advice.flops)} FLOPs, {advice.beyond:.0f}× the largest run{corpus}"
    out.print(heading, style="bold")
    lines = []
    for opinion in advice.opinions:
        size = f"{format_count(opinion.params)} parameters"
        size += f" (95%: {opinion.span('params')})" if opinion.intervals else ""
        if opinion is advice.best:
            loss = f", for a loss near {format_loss(opinion.loss)}" if opinion.loss else ""
            lines.append(f"Train {size} on {format_count(opinion.tokens)} tokens{loss}, by {opinion.name}.")
        else:
            lines.append(f"By {opinion.name}: {size}.")
    command = advice.build and advice.build.command
    if advice.build and command:
        lines.append(f"Nearest real model: {build_text(advice.build)}")
    for line in lines:
        print_indented(line)
    if command:
        out.print(f"  {command}", style="cyan", soft_wrap=True)
    for doubt in advice.doubts:
        print_indented(doubt, "yellow")
