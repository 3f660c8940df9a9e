"""The loss surface L(N, D) = E + A/N^α + B/D^β, and its published constants."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Law:
    """Loss as a function of parameters N and training tokens D."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    @property
    def a(self) -> float:
        """The exponent in N* ∝ C^a."""
        return self.beta / (self.alpha + self.beta)

    def loss(self, N: ArrayLike, D: ArrayLike) -> Floats:
        return chinchilla_loss(N, D, self.E, self.A, self.B, self.alpha, self.beta)


PRESETS = {
    "chinchilla": Law(1.69, 406.4, 410.7, 0.34, 0.28),  # Hoffmann et al. 2022, as printed
    "sardana": Law(1.69, 406.4, 410.7, 0.336, 0.283),  # Sardana et al. 2023
    "epoch": Law(1.817218, 477.826, 2143.42, 0.347311, 0.367172),  # Besiroglu et al. 2024
}
CHINCHILLA = PRESETS["chinchilla"]


def chinchilla_loss(
    N: ArrayLike,
    D: ArrayLike,
    E: ArrayLike = CHINCHILLA.E,
    A: ArrayLike = CHINCHILLA.A,
    B: ArrayLike = CHINCHILLA.B,
    alpha: ArrayLike = CHINCHILLA.alpha,
    beta: ArrayLike = CHINCHILLA.beta,
) -> Floats:
    """E + A/N^α + B/D^β, broadcast over every argument."""
    N, D, E, A, B, alpha, beta = (np.asarray(x, dtype=np.float64) for x in (N, D, E, A, B, alpha, beta))
    loss: Floats = E + A / N**alpha + B / D**beta
    return loss
