"""What limits a comparison of a table's exponents with the published ones."""

from collections.abc import Iterator
from typing import Any

from ..analysis.result import Fits
from ..laws.published import PUBLISHED
from ..models.family import Family
from ..quantities import extent, format_count
from .runs import numbers_in


def limits(fits: Fits) -> Iterator[str]:
    frame = fits.table.frame
    if len(frame) and "flops" in fits.measured:
        low, high = frame["flops"].min(), frame["flops"].max()
        gap = PUBLISHED["chinchilla"][1]["flops"][0] / high
        below = f" The smallest of those is {format_count(gap)} times the largest here."
        yield (
            f"Scale. The runs span a factor of {format_count(high / low)} in compute, and Chinchilla's "
            f"about 10K.{below if gap > 2 else ''}"
        )
    if (family := fits.family) and family.rates:
        yield f"Counting. {_counting(frame, family)}"
        rates = "one learning rate" if frame["lr"].nunique() == 1 else "a learning rate for each width"
        batches = "one batch size" if frame["batch_size"].nunique() == 1 else "several batch sizes"
        rates = "the recipe's rule for learning rates" if "lr" in family.by_rule else rates
        yield (
            f"Tuning. The study used {rates} and {batches}, not the best for each run. Mending warm-up, "
            f"counting and tuning moved a from 0.835 to 0.497 for Porian et al. 2024."
        )
        if (most := numbers_in(fits.fitted_rows, "epochs").max()) > 1.01:
            yield f"Repetition. Some runs read their data {most:.1f} times; the fits take tokens as fresh."
    else:
        yield (
            "Counting. Chinchilla counted every parameter and Kaplan left embeddings out. This table's "
            "sizes are used as given, and at small scale the choice alone can move a by 0.2 or more."
        )
        yield (
            "Tuning. The fits assume that every run had a fair learning rate, batch size and warm-up. "
            "Mending those and the counting moved a from 0.835 to 0.497 for Porian et al. 2024."
        )
    yield "Data. Losses and tokens per parameter belong to one corpus and tokenizer. Only exponents compare."
    yield "Intervals. The forecast's allow for a wrong form, others only for noise, none for a new recipe."


def _counting(frame: Any, family: Family) -> str:
    if not family.embeddings:
        return "Sizes and FLOPs leave out the embedding and the head, as Kaplan's do and Chinchilla's do not."
    counted = numbers_in(frame, "embedding_params")
    share = (counted if len(counted) else family.vocab_size * frame["d_model"]) / frame["params"]
    flops = "are 6ND" if family.data == "addition" else "include the head and attention"
    return (
        f"Sizes include the embedding, as Chinchilla's do and Kaplan's do not; it is "
        f"{extent(share, '{:.0%}'.format)} of these models. FLOPs {flops}."
    )
