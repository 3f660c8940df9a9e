"""From FLOPs to GPU-hours and dollars."""

from dataclasses import dataclass

from ..errors import InputError
from ..models.cards import CARDS, peak_flops
from ..quantities import format_flops, parse_number

DEFAULT_MFU = 0.4
# Below this a "peak" is a card's model number or a count of TFLOP/s.
SMALLEST_PEAK = 1e9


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
