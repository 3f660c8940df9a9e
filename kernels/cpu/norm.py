"""RMSNorm over the columns of (features, tokens)."""

from .simd import LANES, Array, first, fma, kernel, load, row, splat, sqrt, store, sum_lanes


@kernel
def rms_norm(x: Array, gain: Array, epsilon: float, y: Array, kept: Array) -> None:
    """y = x·scale·gain. The backward pass finds each token's scale = 1/rms in the first row of `kept`."""
    (d, n), scales = x.shape, row(kept, 0)
    for j in range(0, n, LANES):
        store(scales + j, splat(0.0), LANES)
    for i in range(d):
        for j in range(0, n, LANES):
            value = load(row(x, i) + j, n - j)
            store(scales + j, fma(value, value, load(scales + j, LANES)), LANES)
    for j in range(0, n, LANES):
        store(
            scales + j, splat(1.0) / sqrt(fma(load(scales + j, LANES), splat(1 / d), splat(epsilon))), LANES
        )
    for i in range(d):
        own = splat(gain[i])
        for j in range(0, n, LANES):
            store(row(y, i) + j, load(row(x, i) + j, n - j) * load(scales + j, LANES) * own, n - j)


@kernel
def rms_norm_backward(dy: Array, x: Array, gain: Array, kept: Array, dgain: Array, skip: Array) -> None:
    """Turn dy into dx in place, plus the gradient `skip` of the residual path (if it has rows)."""
    (d, n), scales, along = x.shape, row(kept, 0), row(kept, 1)
    has_skip = skip.shape[0] > 0
    for j in range(0, n, LANES):
        store(along + j, splat(0.0), LANES)
    for i in range(d):
        own, total = splat(gain[i]), splat(0.0)
        for j in range(0, n, LANES):
            term = load(row(dy, i) + j, n - j) * load(row(x, i) + j, n - j) * load(scales + j, LANES)
            store(along + j, fma(term, own, load(along + j, LANES)), LANES)
            total = total + term
        dgain[i] += first(sum_lanes(total))
    for j in range(0, n, LANES):
        store(along + j, load(along + j, LANES) * load(scales + j, LANES) * splat(1 / d), LANES)
    for i in range(d):
        own = splat(gain[i])
        for j in range(0, n, LANES):
            dx = load(row(dy, i) + j, n - j) * own - load(row(x, i) + j, n - j) * load(along + j, LANES)
            rest = load(row(skip, i) + j, n - j) if has_skip else splat(0.0)
            store(row(dy, i) + j, fma(dx, load(scales + j, LANES), rest), n - j)
