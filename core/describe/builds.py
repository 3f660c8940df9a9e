"""The nearest real model in words: its shape, its steps and its memory."""

from collections.abc import Iterator
from typing import Any

from ..errors import option
from ..findings import Notice
from ..models.cards import memory_gb
from ..models.family import Build
from ..quantities import format_count
from ..sizing.answer import Answer
from ..sizing.builds import ShapedBuild
from ..sizing.memory import memory_of


def build_text(build: Build | ShapedBuild) -> str:
    run = build.to_dict()
    steps = f"for {format_count(build.tokens)} tokens."
    if build.steps:
        steps = f"for {build.steps:,} steps of {run['batch_size']:,} × {run['block_size']:,} tokens."
    if isinstance(build, ShapedBuild):
        shape = build.architecture
        return (
            f"width/layers/heads {shape.size}, {shape.n_kv_head} key-value heads, MLP {shape.hidden}, "
            f"{'tied' if shape.tied else 'untied'} vocabulary of {shape.vocab_size:,} "
            f"({format_count(shape.params)} parameters, "
            f"{format_count(shape.embedding_params)} in embeddings), {steps}"
        )
    model, family = build.architecture, build.family
    counts = f"{format_count(model.params)} {'active ' * bool(model.experts)}parameters"
    if model.experts:
        counts += f", {format_count(model.total_params)} with all {model.experts} experts"
    if not family.embeddings:
        counts += f", {format_count(family.params(model))} without embeddings"
    return f"width/layers/heads {model.size} ({counts}), {steps}"


def gigabytes(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g} GB" if value >= 0.1 else f"{value * 1000:.2g} MB"


def build_notes(sizing: Answer) -> Iterator[str]:
    if not (build := sizing.build):
        return
    settings = sizing.hyperparameters
    unknown = settings and settings.batch_size is not None and not build.steps
    yield f"Nearest real model: {build_text(build)}" + (
        f" For its steps, give the trials' sequence length with {option('context')}." * bool(unknown)
    )
    memory, gpus = memory_of(build.architecture), _gpus(sizing)
    shared = f" ({gigabytes(memory.training / gpus)} a GPU, sharded)" if gpus and gpus > 1 else ""
    yield (
        f"Memory: {gigabytes(memory.training)} to train{shared}, plus {gigabytes(memory.activations)} a "
        f"sequence of {build.architecture.block_size:,}; {gigabytes(memory.serving)} to serve in 16 bits."
    )


def build_warnings(sizing: Answer) -> Iterator[Notice]:
    hardware, gpus = sizing.question.hardware, _gpus(sizing)
    if not (hardware and gpus and (room := memory_gb(str(hardware.train.card))) and (build := sizing.build)):
        return
    if (need := memory_of(build.architecture).training / gpus) > room:
        yield Notice(
            "out-of-memory",
            f"Even sharded, the weights and optimiser take {gigabytes(need)} a GPU, and this card has "
            f"{room} GB. Use more GPUs, or limit the size with {option('max_params')}.",
        )


def _gpus(sizing: Answer) -> Any:
    return sizing.question.inputs.get("gpus")
