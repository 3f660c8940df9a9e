"""GPUs, and from FLOPs to GPU-hours and dollars."""

from dataclasses import dataclass
from typing import NamedTuple

from ..errors import InputError
from ..findings import format_flops, parse_number

DEFAULT_MFU = 0.4
SMALLEST_PEAK = 1e9  # below this a "peak" is a card's model number or a count of TFLOP/s


class Card(NamedTuple):
    peak: float  # dense 16-bit FLOP/s, from NVIDIA's data sheets (fp32 accumulation, no sparsity)
    memory: int  # the most GB that it comes with
    names: tuple[str, ...]  # as the driver reports it


CARDS = {
    "t4": Card(65e12, 16, ("Tesla T4",)),
    "3090": Card(71e12, 24, ("NVIDIA GeForce RTX 3090",)),
    "4090": Card(165.2e12, 24, ("NVIDIA GeForce RTX 4090",)),
    "5090": Card(209.5e12, 32, ("NVIDIA GeForce RTX 5090",)),
    "a100": Card(
        312e12,
        80,
        ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe"),
    ),
    "h100": Card(989e12, 80, ("NVIDIA H100 80GB HBM3",)),
    "h100-pcie": Card(756e12, 80, ("NVIDIA H100 PCIe",)),
    "h200": Card(989e12, 141, ("NVIDIA H200",)),
}


def peak_flops(name: str) -> float | None:
    """The peak of a card by its short or exact name. Similar names are not guessed at."""
    for short_name, card in CARDS.items():
        if name.lower() == short_name or name in card.names:
            return card.peak
    return None


def memory_gb(short_name: str) -> int | None:
    card = CARDS.get(short_name.lower())
    return card.memory if card else None


@dataclass(frozen=True)
class Rate:
    """A card at one job: its name or peak FLOP/s, the share of that it reaches, and dollars an hour."""

    card: str | float
    mfu: float = DEFAULT_MFU
    price: float | None = None

    def __post_init__(self) -> None:
        if not self.peak >= SMALLEST_PEAK:
            raise InputError(
                f"{self.card!r} is not a known card. Name one of {', '.join(CARDS)}, "
                f"or give its peak FLOP/s, like 624e12."
            )
        if not 0 < self.mfu <= 1:
            raise InputError(f"An MFU is a fraction above 0 and at most 1, like 0.4, not {self.mfu:g}.")
        if self.price is not None and not 0 < self.price < float("inf"):
            raise InputError(f"A price is dollars per GPU-hour, above 0, not {self.price:g}.")

    def __str__(self) -> str:
        name = self.card if peak_flops(str(self.card)) else f"{format_flops(self.peak)} FLOP/s"
        return f"{name} at {self.mfu:.0%} MFU" + (f", ${self.price:,.2f}/h" if self.price else "")

    @property
    def peak(self) -> float:
        try:
            return peak_flops(str(self.card)) or parse_number(str(self.card))
        except InputError:
            return 0.0

    def per_flop(self, unit: str) -> float:
        """What one FLOP costs in "flops", "gpu_hours" or "dollars"."""
        if unit == "flops":
            return 1.0
        hours = 1 / (3600 * self.peak * self.mfu)
        return hours * self.price if unit == "dollars" and self.price else hours


@dataclass(frozen=True)
class Hardware:
    """Where a model is trained, reads prompts and writes replies. Serving defaults to training's rate."""

    train: Rate
    input: Rate | None = None
    output: Rate | None = None

    def __post_init__(self) -> None:
        if len({rate.price is None for rate in self.rates}) > 1:
            raise InputError("Give a price for training and for serving, or for neither.")

    @property
    def rates(self) -> tuple[Rate, Rate, Rate]:
        return self.train, self.input or self.train, self.output or self.train

    @property
    def units(self) -> tuple[str, ...]:
        """What costs can be stated in, beside FLOPs."""
        return ("gpu_hours", "dollars") if self.train.price else ("gpu_hours",)
