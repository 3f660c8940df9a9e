"""What is known of a table because a study wrote it. docs/formats.md lists its columns."""

from .cells import Cells

_REQUIRED = {"run", "params", "tokens", "flops", "loss", "budget", "seed", "status"}

TEXT = ("status", "size", "data", "tokenizer", "model", "note", "schedule")
# Blank in the studies that they do not apply to.
OPTIONAL = (
    *("digits", "accuracy", "experts", "top_k", "capacity", "total_params", "dropped"),
    *("unique_tokens", "cooldown", "trunk", "inherited_steps"),
)
# Each value of one of these is a study with a law of its own.
KINDS = ("digits", "experts", "top_k", "capacity", "schedule", "cooldown")
# Two studies can give one name to different cells; these tell them apart.
IDENTITY = (
    *("run", "params", "budget", "seed", "data", "tokenizer", "model", "block_size", "batch_size", "lr"),
    *("unique_tokens", *KINDS),
)
DEFAULT_SCHEDULE = "cosine"


def is_study(cells: Cells) -> bool:
    return cells.columns.keys() >= _REQUIRED
