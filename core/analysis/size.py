"""`size_model`, for a law given in any of the ways that users give one."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, get_args

from numpy.typing import ArrayLike

from ..errors import InputError, option
from ..files import is_kind
from ..findings import parse_number
from ..laws import KINDS
from ..laws.repeated import with_repeats
from ..models.cards import Hardware
from ..sizing.answer import Sizing, solve
from ..sizing.question import Approach, Basis, Question
from ..solver.forms import PRESETS, Law, LawForm

if TYPE_CHECKING:
    from .result import Analysis

LawLike: TypeAlias = "str | os.PathLike[str] | LawForm | Analysis | Basis"


def size_model(
    *,
    compute: ArrayLike | None = None,
    gpu_hours: ArrayLike | None = None,
    dollars: ArrayLike | None = None,
    days: ArrayLike | None = None,
    gpus: ArrayLike | None = None,
    loss: ArrayLike | None = None,
    match_params: ArrayLike | None = None,
    match_compute: ArrayLike | None = None,
    params: ArrayLike | None = None,
    tokens: ArrayLike | None = None,
    inference_tokens: ArrayLike | None = None,
    input_tokens: ArrayLike | None = None,
    output_tokens: ArrayLike | None = None,
    unique_tokens: ArrayLike | None = None,
    max_params: ArrayLike | None = None,
    max_tokens: ArrayLike | None = None,
    max_memory: ArrayLike | None = None,
    experts: int | None = None,
    max_total_params: float | None = None,
    vocab_size: int | None = None,
    context: int | None = None,
    hardware: Hardware | None = None,
    law: "LawLike | None" = None,
    approach: Approach | None = None,
) -> Sizing:
    """Size a model, exactly. Every number broadcasts. Ask one of:

    - `compute`, `gpu_hours`, `dollars`, or `days` on `gpus`: the best model for a budget, serving included;
    - `loss`: the cheapest model, over its life, that reaches it;
    - `match_params` or `match_compute`: the same, for the loss of that compute-optimal model;
    - `params` with `tokens`: that model's loss, and the cost it wastes.

    Beside a budget or a loss, `params` or `tokens` fixes that count, and `max_params`, `max_tokens` and
    `max_memory` (GB, to serve) limit it. `vocab_size` and `context` are those of the nearest real model.
    A fit with several numbers of `experts` chooses one, within `max_total_params`.
    Serving is `inference_tokens`, or `input_tokens` and `output_tokens` where `hardware` prices them apart.
    `law` is a preset's name, a `Law`, an `Analysis` or the path of a saved one. A fit answers by its
    forecast, unless `approach` asks for its plain "surface" or its "isoflop" valleys.
    """
    asked = dict(locals())  # the signature above is the one list of a question's inputs
    del asked["law"], asked["approach"]
    options = {kind: {name: asked.pop(name) for name in kind.options} for kind in KINDS}
    question = Question.of(**asked)
    basis = basis_of(law, unique_tokens is not None, approach)
    for kind, own in options.items():
        if any(value is not None for value in own.values()) or (own and basis.approach == kind.key):
            return kind.size(question, basis, own)
    return solve(question, basis)


def basis_of(law: "LawLike | None", repeats: bool = False, approach: Approach | None = None) -> Basis:
    """From whatever `size_model` takes as its law. `repeats` asks for a law of a limited corpus."""
    if isinstance(law, Basis):
        return law
    if approach not in (None, *get_args(Approach)):
        raise InputError(f"{option('approach')} is one of {', '.join(get_args(Approach))}, not {approach!r}.")
    if law is None:
        law = "muennighoff" if repeats else "epoch"
    found = _read(os.fspath(law)) if isinstance(law, str | os.PathLike) else law
    if isinstance(found, LawForm):
        found = Basis.of_law(found)
    if isinstance(found, Basis):
        if approach:
            raise InputError(
                f"{option('approach')} chooses within a fit of your own, and the law is {found.name}."
            )
        basis = replace(found, kinds=dict.fromkeys(KINDS))
        return with_repeats(basis) if repeats else basis

    from .advice import basis_of_fit  # late, since a published law needs none of a table's fits
    from .result import Analysis

    if not isinstance(found, Analysis):
        raise InputError(
            f"A law is a preset's name, a Law, an Analysis or a path, not a {type(found).__name__}."
        )
    return basis_of_fit(found, repeats, approach)


def _read(text: str) -> "Basis | Law | Analysis":
    name, path, numbers = text.strip().lower(), Path(text).expanduser(), text.split(",")
    if name in PRESETS:
        return Basis.of_preset(name)
    if path.is_file() and is_kind(path, "saved law"):
        raise InputError(f"{path} is a law from fit-law, which predicts but does not size. Give a fit.json.")
    if text and path.exists():
        from .result import load_analysis

        return load_analysis(path)
    if len(numbers) == 5:
        return Law(*map(parse_number, numbers))
    raise InputError(
        f"There is no law or file named {text!r}. Give a preset ({', '.join(PRESETS)}), "
        f"a fit.json or its folder, or five numbers: E,A,B,alpha,beta."
    )
