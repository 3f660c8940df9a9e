"""A user's law in a form that the solver can run.

A formula is parsed, and never run as Python. A function is traced, else compiled by Numba, else called back.
"""

import ast
import ctypes
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from types import FunctionType, SimpleNamespace
from typing import Any, Literal, Self

import numpy as np

from ..arrays import Floats, Interval, floats
from ..errors import InputError
from ..findings import counted
from ..jit.compiler import Pointer, compile_by_row
from .forms import LawForm
from .general import evaluate
from .search import search_scale, value_at
from .tape import Tape, Traced

MAX_CONSTANTS = 24
Speed = Literal["traced", "compiled", "python"]
_MATH = {
    name: getattr(np, name) for name in ("exp", "log", "log2", "log10", "log1p", "expm1", "sqrt", "tanh")
}
_MATH |= {"pow": np.power, "fabs": np.absolute}

MAX_LENGTH = 4000
FUNCTIONS: dict[str, Any] = {
    **{f.__name__: f for f in (np.exp, np.log, np.log2, np.log10, np.log1p, np.expm1, np.sqrt, np.tanh)},
    **{"ln": np.log, "abs": np.absolute, "min": np.minimum, "max": np.maximum, "where": np.where},
}
_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_SIGNS = dict(
    zip(_OPERATORS.values(), ["+", "-", "*", "/", "^", "-", "+", "<", "<=", ">", ">="], strict=True)
)
_PATTERNS = {np.negative: "(-{})", np.positive: "{}", np.square: "({}^2)", np.clip: "min(max({}, {}), {})"}
_AS_TYPED = str.maketrans({"^": "**", "−": "-", "–": "-", "×": "*", "·": "*", "\n": " "})


@dataclass(frozen=True)
class FormulaLaw(LawForm):
    function: Callable[..., Any]  # of the columns and then the constants, in these orders
    columns: tuple[str, ...]
    constants: Mapping[str, Any]

    def loss(self, *inputs: Any) -> Floats:
        return floats(self.function(*map(floats, inputs), *self.constants.values()))

    @property
    def values(self) -> dict[str, Any]:
        return dict(self.constants)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return replace(self, constants={**self.constants, **values})


class Formula:
    """Text such as `E + A/params^alpha`. A name with spaces or symbols goes between backticks."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise InputError(f"A formula has at most {MAX_LENGTH:,} characters, and this has {len(text):,}.")
        self.text, self.names, self._quoted = text, list[str](), re.findall(r"`([^`]+)`", text)
        plain = re.sub(r"`([^`]+)`", lambda found: f" _quoted_{self._quoted.index(found[1])} ", text)
        plain = re.sub(r"^\s*\w+\s*(\([\w\s,]*\))?\s*[=~](?!=)", "", plain.translate(_AS_TYPED))
        try:
            self._evaluate = self._parsed(ast.parse(plain.strip(), mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
            problem = getattr(error, "msg", "it is nested too deeply, or a number is too large")
            raise InputError(
                f"{text!r} is not a formula: {problem}. Write it like E + A/params^alpha."
            ) from None

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self._evaluate(values)

    def _parsed(self, node: ast.expr) -> Callable[[Mapping[str, Any]], Any]:
        match node:
            case ast.Constant(value=int() | float() as value):
                number = np.float64(value)
                return lambda _: number
            case ast.Name(id=name):
                name = self._quoted[int(name[8:])] if self._quoted and name.startswith("_quoted_") else name
                if name not in self.names:
                    self.names.append(name)
                return lambda values: values[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [left, right]
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _OPERATORS:
                function, operands = _OPERATORS[type(comparison)], [left, right]
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                function, operands = _OPERATORS[type(sign)], [operand]
            case ast.Call(ast.Name(id=name), operands, []) if name in FUNCTIONS:
                function = FUNCTIONS[name]
                count = getattr(function, "nin", 3)
                if len(operands) != count:
                    raise InputError(f"In the formula, {name} takes {counted(count, 'argument')}.")
            case _:
                raise InputError(
                    f"A formula cannot hold {ast.unparse(node)!r}. It may use columns, constants, numbers, "
                    f"+ - * / ^ < >, and {', '.join(FUNCTIONS)}."
                )
        parts = [self._parsed(operand) for operand in operands]
        return lambda values: function(*(part(values) for part in parts))


class Written(np.lib.mixins.NDArrayOperatorsMixin):
    """A stand-in that a function's arithmetic turns into the text of its formula."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise TypeError("too long to write")
        self.text = text

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **_: Any) -> "Written":
        texts = [x.text if isinstance(x, Written) else _number_text(x) for x in operands]
        if ufunc in _PATTERNS:
            return Written(_PATTERNS[ufunc].format(*texts))
        if ufunc in _SIGNS:
            return Written(f"({texts[0]} {_SIGNS[ufunc]} {texts[1]})")
        name = next(name for name, function in FUNCTIONS.items() if function is ufunc)
        return Written(f"{name}({', '.join(texts)})")

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> "Written":
        return self.__array_ufunc__(function, "__call__", *operands)

    def __bool__(self) -> bool:
        raise TypeError("a branch has no formula")


def _number_text(value: Any) -> str:
    return f"({float(value)!r})" if value < 0 else repr(float(value))


@dataclass(frozen=True)
class Runnable:
    function: Callable[..., Any]  # of the columns and then the constants; it broadcasts, and can be traced
    speed: Speed
    formula: str | None  # where the function amounts to one


def arguments_of(function: Callable[..., Any] | Formula, known: Sequence[str]) -> list[str]:
    """An argument with a default counts only if it is `known`."""
    if isinstance(function, Formula):
        return function.names
    parameters = inspect.signature(function).parameters.values()
    named = (x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL))
    return [x.name for x in named if x.default is x.empty or x.name in known]


def _from_formula(formula: Formula, names: Sequence[str]) -> Runnable:
    return Runnable(lambda *values: formula(dict(zip(names, values, strict=True))), "traced", formula.text)


def checked_bounds(bounds: Mapping[str, Any]) -> dict[str, Interval]:
    checked = {name: _checked(name, ends) for name, ends in bounds.items()}
    if not 0 < sum(low < high for low, high in checked.values()) <= MAX_CONSTANTS:
        raise InputError(f"A law has 1 to {MAX_CONSTANTS} constants to fit, each with bounds like (0, 3).")
    return checked


def _checked(name: str, ends: Any) -> Interval:
    try:
        low, high = (float(ends),) * 2 if isinstance(ends, Real) else map(float, ends)
    except (TypeError, ValueError):
        raise InputError(f"The bounds of {name!r} are two numbers, like (0, 3), not {ends!r}.") from None
    if not math.isfinite(high - low):
        raise InputError(f"The bounds of {name!r} must be finite, since the search covers all between them.")
    if low > high:
        raise InputError(
            f"The bounds of {name!r} are reversed: give the lower first, as in ({high:g}, {low:g})."
        )
    return low, high


def runnable(
    function: Callable[..., Any] | Formula, columns: Mapping[str, Floats], bounds: Mapping[str, Interval]
) -> Runnable:
    names = [*columns, *bounds]
    if isinstance(function, Formula):
        return _from_formula(function, names)
    # Each way to run a function is checked against the function itself, at some constants and rows.
    shares = np.random.default_rng(0).uniform(0.05, 0.95, (12, len(bounds)))
    scales = [search_scale(ends) for ends in bounds.values()]
    trials = np.array([list(map(value_at, scales, line)) for line in shares])
    some_rows = [x[:: 1 + x.size // 64].copy() for x in columns.values()]
    return _from_function(function, names, some_rows, trials)


@np.errstate(all="ignore")
def _from_function(
    function: Callable[..., Any], names: Sequence[str], columns: list[Floats], trials: Floats
) -> Runnable:
    """`trials` are some values of the constants, on which each quicker way must match the function itself."""

    def by_name(target: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values: target(**dict(zip(names, values, strict=True)))

    plain, arrays = _in_python(by_name(function), columns, trials[0]), by_name(_with_numpy(function))
    expected = [plain(*columns, *constants) for constants in trials]

    def matches(candidate: Callable[..., Any]) -> bool:
        """Through the solver's own kernel."""
        tape = Tape(
            lambda *x: candidate(*(c.copy() for c in columns), *x) * 1, trials.shape[1], columns[0].size
        )
        found = np.array([evaluate(tape, constants) for constants in trials])
        usual = np.isfinite(expected) & (np.abs(expected) < 1e200)
        return np.allclose(found[usual], np.array(expected)[usual], rtol=1e-8, atol=1e-200)

    with suppress(Exception):  # whatever a function does that cannot be traced
        if matches(arrays):
            return Runnable(arrays, "traced", _written(arrays, names, matches))
    count = len(columns)
    with suppress(Exception):  # or that Numba cannot compile
        places = [*range(trials.shape[1], len(names)), *range(trials.shape[1])]
        order = [places[names.index(name)] for name in arguments_of(function, names)]
        compiled = compile_by_row(function, order)
        candidate = _called(compiled, compiled.address, count, lambda *x: _by_pointer(compiled, count, x))
        if matches(candidate):
            return Runnable(candidate, "compiled", None)

    def callback(data: Any, length: int) -> None:
        table = np.ctypeslib.as_array(data, (len(names) + 1, length))
        table[-1] = np.nan
        with np.errstate(all="ignore"), suppress(Exception):
            table[-1] = plain(*table[-1 - count : -1].copy(), *table[: -1 - count, 0])

    pointer = Pointer(callback)
    return Runnable(
        _called(pointer, ctypes.cast(pointer, ctypes.c_void_p).value or 0, count, plain), "python", None
    )


def _in_python(function: Callable[..., Any], columns: list[Floats], trial: Floats) -> Callable[..., Floats]:
    """The function itself: on whole columns if it takes them, and else a row at a time."""

    def one(*values: float) -> float:
        try:
            return float(function(*values))
        except (ArithmeticError, ValueError):
            return math.nan

    by_row = np.vectorize(one, otypes=[np.float64])
    try:
        if np.shape(function(*(x.copy() for x in columns), *trial)) not in ((), columns[0].shape):
            raise InputError("The function must give one loss for each row.")
    except InputError:
        raise
    except Exception:
        try:
            by_row(*columns, *trial)
        except Exception as error:
            raise InputError(f"The function failed on these runs: {type(error).__name__}: {error}") from error
        return by_row

    def whole(*values: Any) -> Floats:
        inputs, constants = (
            np.broadcast_arrays(*values[: len(columns)]),
            np.broadcast(*values[len(columns) :]),
        )
        if constants.ndim:  # resamples, or nudged constants
            return np.asarray(by_row(*values))
        try:
            return np.broadcast_to(
                function(*(x.copy() for x in inputs), *values[len(columns) :]), inputs[0].shape
            )
        except (ArithmeticError, ValueError):
            return np.full(inputs[0].shape, np.nan)

    return whole


def _with_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same code, with NumPy's functions in place of `math`'s and of `min` and `max`."""
    function = getattr(function, "py_func", function)
    if not isinstance(function, FunctionType):
        return function
    swaps = {id(getattr(math, name)): ufunc for name, ufunc in _MATH.items()}
    swaps[id(math)] = SimpleNamespace(**vars(math) | _MATH)
    names = {"min": np.minimum, "max": np.maximum} | {
        k: swaps.get(id(x), x) for k, x in function.__globals__.items()
    }
    twin = FunctionType(function.__code__, names, argdefs=function.__defaults__, closure=function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _written(function: Callable[..., Any], names: Sequence[str], matches: Callable[..., bool]) -> str | None:
    with suppress(Exception):
        text = function(*map(Written, names)).text
        text = ast.unparse(ast.parse(text.replace("^", "**"))).replace(" ** ", "^")  # drops spare brackets
        if matches(_from_formula(Formula(text), names).function):
            return str(text)
    return None


def _called(keep: object, address: int, columns: int, evaluate: Callable[..., Floats]) -> Callable[..., Any]:
    def function(*values: Any, _alive: object = keep) -> Any:
        if isinstance(values[-1], Traced):
            return values[-1].tape.call(address, values[:columns])
        return evaluate(*values)

    return function


def _by_pointer(compiled: Any, columns: int, values: Sequence[Any]) -> Floats:
    table = np.array(
        np.broadcast_arrays(*values[columns:], *values[:columns], 0.0), dtype=np.float64, order="C"
    )
    if table.size:
        Pointer(compiled.address)(table.ctypes.data_as(ctypes.POINTER(ctypes.c_double)), table[0].size)
    found: Floats = table[-1]
    return found
