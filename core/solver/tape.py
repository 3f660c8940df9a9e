"""Any law's formula as a list of operations, which one compiled kernel evaluates and differentiates.

The formula is called once, with the table's real columns and with stand-ins for its constants. What
involves no constant is plain NumPy, done then and there. The rest is recorded, and replayed an operation
at a time over all rows, in loops that vectorise. So a new form needs no compiling and no derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arrays import Floats, Ints
from ..jit.compiler import call, helper
from ..jit.vecmath import exp, log

ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, LESS, MASK, EXP, LOG, CALL = range(10)
# An operation: what it does, the slots of its result and its operands, whether those depend on the
# constants, and whether its result is the same in every row.
CODE, RESULT, LEFT, RIGHT, LEFT_VARIES, RIGHT_VARIES, UNIFORM = range(7)

_CODES = {
    np.add: ADD,
    np.subtract: SUBTRACT,
    np.multiply: MULTIPLY,
    np.divide: DIVIDE,
    np.minimum: MINIMUM,
    np.less: LESS,
    np.exp: EXP,
    np.log: LOG,
}


def _power(x: Any, y: Any) -> Any:
    if isinstance(y, Traced) or np.ndim(y) or y % 1 or abs(y) > 8:
        with np.errstate(divide="ignore"):  # 0 to a positive power must have a derivative
            return np.exp(y * (np.log(x) if isinstance(x, Traced) else np.log(x).clip(-1e6)))
    return 1 / _power(x, -y) if y < 0 else x if y == 1 else x * _power(x, y - 1) if y else 1.0


def _where(condition: Any, x: Any, y: Any) -> Any:
    tape = next(value.tape for value in (condition, x, y) if isinstance(value, Traced))
    return tape.record(MASK, x, condition) + tape.record(MASK, y, 1 - condition * 1.0)


_REWRITES: dict[Any, Callable[..., Any]] = {
    np.power: _power,
    np.float_power: _power,
    np.square: lambda x: x * x,
    np.sqrt: lambda x: _power(x, 0.5),
    np.reciprocal: lambda x: 1 / x,
    np.positive: lambda x: x,
    np.negative: lambda x: 0 - x,
    np.maximum: lambda x, y: -np.minimum(-x, -y),
    np.absolute: lambda x: np.maximum(x, -x),
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    np.expm1: lambda x: np.exp(x) - 1,
    np.log1p: lambda x: np.log(1 + x),
    np.log2: lambda x: np.log(x) / np.log(2),
    np.log10: lambda x: np.log(x) / np.log(10),
    np.logaddexp: lambda x, y: np.maximum(x, y) + np.log1p(np.exp(-abs(x - y))),
    np.tanh: lambda x: 1 - 2 / (1 + np.exp(2 * np.minimum(x, 40))),
    np.greater: lambda x, y: np.less(y, x),
    np.greater_equal: lambda x, y: 1 - np.less(x, y),
    np.less_equal: lambda x, y: 1 - np.less(y, x),
    np.where: _where,
}


class Tape:
    """A slot holds a value for each row. The first slots are the constants', and the last the result's."""

    def __init__(self, formula: Callable[..., Any], constants: int, rows: int) -> None:
        self._slots: list[Any] = [0.0] * constants
        self._operations: list[tuple[int, ...]] = []
        result = formula(*(Traced.of(self, slot, True) for slot in range(constants)))
        if not (self._operations and isinstance(result, Traced) and result.slot == len(self._slots) - 1):
            self.record(ADD, result, 0.0)
        self.operations = np.array(self._operations, dtype=np.int64)
        self.slots = np.empty((len(self._slots), rows))
        for slot, values in zip(self.slots, self._slots, strict=True):
            slot[:] = values

    def record(self, code: int, left: Any, right: Any) -> "Traced":
        slots = [x.slot if isinstance(x, Traced) else self._hold(x) for x in (left, right)]
        uniform = all(x.uniform if isinstance(x, Traced) else not np.ndim(x) for x in (left, right))
        varies, result = (isinstance(x, Traced) for x in (left, right)), self._hold(0.0)
        self._operations.append((code, result, *slots, *varies, uniform))
        return Traced.of(self, result, uniform)

    def call(self, address: int, columns: Sequence[Any]) -> "Traced":
        """A function that cannot be traced, as the first operation: see `jit.pointers`."""
        constants = len(self._slots)
        self._slots += columns
        self._operations.append((CALL, result := self._hold(0.0), address, constants, 0, 0, 0))
        return Traced.of(self, result, False)

    def _hold(self, values: Any) -> int:
        self._slots.append(values)
        return len(self._slots) - 1


class Traced(np.ndarray[Any, Any]):
    """A value that depends on the constants. Read as a plain array, it is NaN."""

    tape: Tape
    slot: int
    uniform: bool

    @classmethod
    def of(cls, tape: Tape, slot: int, uniform: bool) -> "Traced":
        value = np.array(np.nan).view(cls)
        value.tape, value.slot, value.uniform = tape, slot, uniform
        return value

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        if ufunc in _CODES:
            return self.tape.record(_CODES[ufunc], operands[0], operands[-1])
        return _REWRITES[ufunc](*operands) if ufunc in _REWRITES else NotImplemented

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return _REWRITES[function](*operands, **options) if function in _REWRITES else NotImplemented

    def __bool__(self) -> bool:
        raise TypeError("A branch on a constant cannot be traced.")


@helper
def forward(operations: Ints, slots: Floats) -> None:
    """Fill the slots, given the constants'."""
    for k in range(len(operations)):
        n = 1 if operations[k, UNIFORM] else slots.shape[1]
        code, out, a, b = (
            operations[k, CODE],
            operations[k, RESULT],
            operations[k, LEFT],
            operations[k, RIGHT],
        )
        if (code == ADD) | (code == SUBTRACT):
            sign = 1.0 if code == ADD else -1.0
            for i in range(n):
                slots[out, i] = slots[a, i] + sign * slots[b, i]
        elif code == MULTIPLY:
            for i in range(n):
                slots[out, i] = slots[a, i] * slots[b, i]
        elif code == DIVIDE:
            for i in range(n):
                slots[out, i] = slots[a, i] / slots[b, i]
        elif code == MINIMUM:
            for i in range(n):
                x, y = slots[a, i], slots[b, i]
                slots[out, i] = x if x <= y else y
        elif code == LESS:
            for i in range(n):
                slots[out, i] = slots[a, i] < slots[b, i]
        elif code == MASK:
            for i in range(n):
                slots[out, i] = slots[a, i] if slots[b, i] else 0.0
        elif code == CALL:
            call(a, slots.ctypes.data, n)
        elif code == EXP:
            for i in range(n):
                x = slots[a, i]
                value = exp(x if abs(x) < 699 else 0.0)
                slots[out, i] = value if abs(x) < 699 else 0.0 if x < 0 else x * np.inf
        else:
            for i in range(n):
                x = slots[a, i]
                value = log(x)
                slots[out, i] = value if (x > 0) & (x < np.inf) else np.nan
        value = slots[out, 0]
        for i in range(n, slots.shape[1]):
            slots[out, i] = value


@helper
def _differences(address: int, constants: int, out: int, slots: Floats, slopes: Floats) -> None:
    """A called function's derivatives, by nudging each constant. A column's unused line keeps its value."""
    n = slots.shape[1]
    for i in range(n):
        slopes[constants, i] = slots[out, i]
    for j in range(constants):
        value = slots[j, 0]
        step = max(1e-7 * abs(value), 1e-11)
        for i in range(n):
            slots[j, i] = value + step
        call(address, slots.ctypes.data, n)
        for i in range(n):
            slopes[j, i] = slopes[out, i] * (slots[out, i] - slopes[constants, i]) / step
            slots[j, i], slots[out, i] = value, slopes[constants, i]


@helper
def backward(operations: Ints, slots: Floats, slopes: Floats) -> None:
    """The result's derivative in each slot, for every row: reverse-mode differentiation."""
    n = slots.shape[1]
    for slot in range(len(slopes)):
        for i in range(n):
            slopes[slot, i] = slot == len(slopes) - 1
    for k in range(len(operations) - 1, -1, -1):
        code, out = operations[k, CODE], operations[k, RESULT]
        if code == CALL:
            _differences(operations[k, LEFT], operations[k, RIGHT], out, slots, slopes)
        for side in range(0 if code == LESS else 1 if code >= MASK else 2):
            if not operations[k, LEFT_VARIES + side]:
                continue
            own, other = operations[k, LEFT + side], operations[k, RIGHT - side]
            if (code == ADD) | (code == SUBTRACT):
                sign = -1.0 if side and code == SUBTRACT else 1.0
                for i in range(n):
                    slopes[own, i] += sign * slopes[out, i]
            elif (code == MULTIPLY) | (code == MASK) | (code == EXP):
                factor = out if code == EXP else other
                for i in range(n):
                    slopes[own, i] += slopes[out, i] * slots[factor, i]
            elif code == MINIMUM:
                for i in range(n):
                    less = slots[own, i] < slots[other, i] if side else slots[own, i] <= slots[other, i]
                    slopes[own, i] += slopes[out, i] if less else 0.0
            elif side:  # a divisor
                for i in range(n):
                    slopes[own, i] -= slopes[out, i] * slots[out, i] / slots[own, i]
            else:  # a dividend, or a logarithm's argument
                for i in range(n):
                    slopes[own, i] += slopes[out, i] / slots[other, i]
