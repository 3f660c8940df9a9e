"""`exp` and `log` as polynomials, good to about 1e-15. Loops that call the C library's do not vectorise."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from .compiler import inline

LN2 = math.log(2)
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def _reinterpret(source: Any, target: Any) -> Any:
    def define(typing_context, value):  # type: ignore[no-untyped-def]  # Numba cannot read annotations here
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(define)


_to_bits = _reinterpret(types.float64, types.int64)
_from_bits = _reinterpret(types.int64, types.float64)


@inline
def exp(x: float) -> float:
    """e^x = 2^k · e^r with |r| ≤ ln 2 / 2, for |x| < 700."""
    biased = np.int32(x * (1 / LN2) + 1023.5)  # AVX2 converts doubles to 32-bit integers only
    r = x - float(np.int32(biased - 1023)) * LN2
    r2 = r * r
    even = 1 + r2 * (1 / 2 + r2 * (1 / 24 + r2 * (1 / 720 + r2 * (1 / 40320 + r2 * (1 / 3628800)))))
    odd = 1 + r2 * (1 / 6 + r2 * (1 / 120 + r2 * (1 / 5040 + r2 * (1 / 362880 + r2 * (1 / 39916800)))))
    scale: float = _from_bits(np.int64(biased) << 52)
    return (even + r * odd) * scale


@inline
def log(x: float) -> float:
    """ln x = k ln 2 + 2 atanh((m − 1)/(m + 1)) with m in [√½, √2), for finite x > 0."""
    bits = _to_bits(x)
    k = (bits - _SQRT_HALF_BITS) >> 52
    m: float = _from_bits(bits - (k << 52))
    s = (m - 1) / (m + 1)
    z = s * s
    tail = 2 / 9 + z * (2 / 11 + z * (2 / 13 + z * (2 / 15 + z * (2 / 17))))
    return float(np.int32(k)) * LN2 + s * (2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * tail))))
