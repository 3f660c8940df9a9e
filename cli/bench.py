"""`isoflop bench`."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from ..core.models.architecture import Size
from ..core.quantities import format_count, format_duration
from ..trainer.options import Settings, count, option, positive, several, size
from ..trainer.placement import Placement
from ..trainer.study.training import Training
from .flags import pick, with_flags
from .output import JsonFlag, err, out, print_json, print_table

_ROUTING = ("experts", "top_k", "capacity")


@dataclass(frozen=True, kw_only=True)
class SpeedSettings(Settings):
    sizes: tuple[Size, ...] | None = option(None, several(size), "W/L/H,…", "Default: 32/2/1,64/3/2,128/4/2.")
    block_size: int = option(128, count, "N", "Context length.")
    batch_size: int = option(32, count, "N", "Sequences in a step.")
    vocab_size: int = option(256, count, "N", "Tokens in the vocabulary.")
    digits: int | None = option(None, count, "N", "Time addition, with operands of this many digits.")
    seconds: float = option(3.0, positive, "S", "How long to time each for.")


@with_flags(Placement, only=("device",))
@with_flags(Training, only=_ROUTING)
@with_flags(SpeedSettings)
def bench(
    baseline: Annotated[
        bool,
        typer.Option("--baseline", help="Time stock PyTorch beside it; with --experts, the dense model."),
    ] = False,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Measure training speed on this machine."""
    shapes = vars(SpeedSettings(**pick(SpeedSettings, flags))) | {name: flags[name] for name in _ROUTING}
    sizes = shapes.pop("sizes") or several(size)("32/2/1,64/3/2,128/4/2")

    from ..trainer.speed.benchmark import OURS, measure_speed

    report = measure_speed(sizes, **shapes, baseline=baseline, device=flags["device"])
    timed = [row for row in report["results"] if "error" not in row]
    for row in report["results"]:
        if "error" in row:
            err.print(f"{row['size']}, {row['contender']} failed: {row['error']}", style="red")
    if json:
        print_json(report)
    elif timed:
        speeds = {row["size"]: row["tokens_per_second"] for row in timed if row["contender"] == OURS}
        print_table([_describe(row, speeds if baseline else {}) for row in timed])
        out.print(
            f"On {report['hardware']}, at context {report['block_size']} and batch {shapes['batch_size']}."
        )
        out.print(f"MFU is of {report['peak_flops'] / 1e9:,.0f} GFLOP/s, from {report['peak']}.")
        out.print("Speeds add up the runs that train side by side. Memory is the peak for each run.")
    if not timed:
        raise typer.Exit(1)


def _describe(row: dict[str, Any], ours: dict[str, float]) -> dict[str, str]:
    cells = {
        "Size": row["size"],
        "Trainer": row["contender"] + (f" ×{row['runs']}" if row["runs"] > 1 else ""),
        "Tokens/s": format_count(row["tokens_per_second"]),
        "MFU": f"{row['mfu']:.0%}",
        "Compile": format_duration(row["setup_seconds"]),
        "Memory": f"{row['peak_memory'] / 1e6:,.0f} MB" if row["peak_memory"] else "?",
    }
    if ours:
        cells["Ours ÷ it"] = f"{ours.get(row['size'], 0) / row['tokens_per_second']:.1f}×"
    return cells
