"""Holding the Triton model's loss and gradients against autograd's, in fp32."""

import torch

from isoflop.trainer.engine.device import Backend
from isoflop.trainer.engine.loop import sums
from isoflop.trainer.engine.step import Step
from isoflop.trainer.engine.transformer import build_model


def loss_and_gradients(architecture, batch_size, backend, optimizer):
    model, generator = build_model(architecture, 0, None), torch.Generator().manual_seed(1)
    for parameter in model.parameters():  # gains away from one, and attention away from uniform
        parameter.data += torch.randn(parameter.shape, generator=generator) * (
            0.2 if parameter.ndim == 1 else 0.5 * parameter.shape[1] ** -0.5
        )
    shape = batch_size, architecture.block_size + 1
    batch = torch.randint(architecture.vocab_size, shape, generator=generator)
    step = Step(model, backend, shape, 1, optimizer)
    step.update = lambda *_: None
    step.stage(
        (sums(0, batch_size, 0, architecture.scored - 1) if architecture.answer_length else batch)[None],
        torch.ones(1),
    )
    step()
    return [step.losses, *(parameter.grad for parameter in step.parameters)]


def gradient_error(architecture, batch_size, micro_batch, device, precision, optimizer=None):
    """The largest relative error, of the loss or of any one parameter's gradient."""
    backend = Backend(device=device, precision=precision, micro_batch=micro_batch, triton_step=True)
    ours = loss_and_gradients(architecture, batch_size, backend, optimizer)
    exact = loss_and_gradients(
        architecture, batch_size, Backend(device=device, micro_batch=batch_size), optimizer
    )
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)]).max().item()
