"""Holding a job's log against what was asked of it. One that is not shown to have finished has failed."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...core.errors import InputError, option
from ...core.logs.huggingface import WHOLE_BATCH
from ...core.logs.log import STATED_LOSS, Log, Result, Series, in_nats
from ...core.logs.one_run import read_log
from ...core.logs.settings import count_role, stated_counts
from ...core.quantities import format_count, format_flops
from ...core.raw.headers import NATS, loss_standing, read_header
from ...core.raw.table import listed
from .outputs import RESULT_FILE, TOLD, Counted, Outcome, Request

NEAR = 1.1  # a run within this factor of its budget has met it
FAR = 1.5  # and one beyond this factor has not
_ROUGH_STEPS = 0.25  # the error in a last step that is foreseen from a counting run
_FLOPS_OVER_6ND = (0.05, 100.0)  # beyond what embeddings, attention or idle experts can explain
_HIGHEST_LOSS = 1e6  # above it a run has diverged
_MOST_POINTS_A_STEP = 50  # that a counting run can log, by logging each part of a batch
_CURVE_POINTS, _MOST_METRICS = 50, 200
_VALIDATE_AT_THE_END = "Have it validate after its last step, or give it {steps} as its interval"


def read_outcome(out: Path, request: Request) -> Outcome:
    try:
        log = read_log(out, request.pattern, request.context)
    except (InputError, OSError) as error:
        return Outcome(problem=f"its result cannot be read: {str(error).rstrip('.')}")
    outcome = _counted(log, request) if request.counting else _judged(log, request, out)
    problem = outcome.problem or _impossible(outcome.counts)
    return replace(outcome, problem=problem, notes=outcome.notes + log.notes)


def objection(log: Log, request: Request) -> Outcome | None:
    """Why a job that is still running should be stopped."""
    if request.counting:
        if log.points > _MOST_POINTS_A_STEP * request.steps:
            return Outcome(problem=f"it went on to step {log.last_step:,.0f}", overspent=True)
        return None
    log = _without_stated_lengths(log)
    end, counts = _expected_end(log, request), log.counts_at(log.last_step, with_summary=False)
    if problem := _overspending(log.last_step, end, counts, request):
        return Outcome(problem=problem, overspent=True)
    steps = log.series[log.held_out].steps if log.held_out else np.empty(0)
    if not request.validates_at_end and request.by_steps and end and np.sum(steps > 1) >= 2:
        interval = _interval(steps)
        if interval and end % interval and log.last_step < end / 2:
            return _stale(float(steps[-1]), end, interval)
    return None


def _judged(log: Log, request: Request, out: Path) -> Outcome:
    end = _expected_end(log, request)
    log = replace(_without_stated_lengths(log), planned=end)
    if told := TOLD in log.summary:
        totals = {name: series for name, series in log.series.items() if not log.is_loss(name)}
        logged, log = log, replace(log, series=totals, reached=log.last_step, finished=None)
    if (result := log.result()) is None:
        remedy = f". If it prints one in a way of its own, give {option('log_pattern')}"
        return Outcome(problem=f"it left no loss in {out}, in {RESULT_FILE}, a log or its output{remedy}")
    outcome = Outcome(
        loss=result.loss,
        held_out=result.held_out,
        counts=result.counts,
        metrics={name: x for name, x in list(result.metrics.items())[:_MOST_METRICS] if name != TOLD},
        curve=_curve(logged if told else log, end),
        notes=_notes(log, result),
    )
    if log.ending == "diverged" or result.loss > _HIGHEST_LOSS:
        return replace(outcome, loss=math.nan)
    if result.loss <= 0:
        return Outcome(problem=f"its loss is {result.loss:g}, and must be above zero")
    if told:
        return outcome
    if shortfall := _shortfall(log, result, end, request):
        return replace(shortfall, counts=result.counts)
    measured = max(log.last_step, end or 0) if result.step is None else result.step
    share = measured / end if end and request.by_steps and abs(measured - end) > _slack(end, request) else 1.0
    if problem := _overspending(measured, end, result.counts, request):
        return Outcome(problem=problem, overspent=True)
    params = result.counts.get("params")
    if params and request.params and not 1 / NEAR < params / request.params < NEAR:
        return Outcome(problem=f"it reports {params:,.0f} parameters, and {request.params:,.0f} when counted")
    return replace(outcome, share=share)


def _without_stated_lengths(log: Log) -> Log:
    """Tokens and FLOPs among a run's settings are what it was told, and not what it did."""
    settings = {name: x for name, x in log.settings.items() if count_role(name) not in ("tokens", "flops")}
    return replace(log, settings=settings)


def _expected_end(log: Log, request: Request) -> float | None:
    """The last step of a finished run, as its log counts them."""
    if not log.step_name:
        return None
    if request.by_steps:
        return request.last_step or request.steps
    return log.planned or (None if log.total("tokens") else request.last_step)


def _slack(end: float, request: Request) -> float:
    """Some count their steps from zero."""
    return 1 if request.by_steps and not request.last_step else max(1, _ROUGH_STEPS * end)


def _shortfall(log: Log, result: Result, end: float | None, request: Request) -> Outcome | None:
    """Why its loss is not shown to be that of the end of the run."""
    least = end - _slack(end, request) + 1 if end else 0
    stated = log.summary.get("steps", log.summary_step) if result.name in log.summary else None
    if log.finished is False or log.stops_before(least) or (stated is not None and stated < least - 1):
        reached = log.last_step if stated is None else stated
        of = f" of {end:,.0f}" if end else ""
        return Outcome(problem=f"it stopped at step {reached:,.0f}{of}", unfinished=True, stopped_short=True)
    if result.step is not None and not log.step_name:
        return Outcome(problem=f"it trained on after its last held-out loss. {_VALIDATE_AT_THE_END}")
    if result.step is not None:
        steps = log.series[result.name].steps if result.name in log.series else np.array([result.step])
        interval = _interval(steps)
        # One step short is the end of a log that counts from zero. Those at 10, 20 and so on do not.
        is_periodic = interval and len(steps) > 1 and result.step % interval == 0
        counts_from_one = is_periodic and log.first_step > 0
        if result.step < max(least, log.last_step) - (0 if counts_from_one else 1):
            return _stale(result.step, max(end or 0, log.last_step), interval)
    by_steps = bool(end and log.last_step > 1)
    for role, asked in ("tokens", request.tokens), ("flops", request.flops):
        spent = result.counts.get(role)
        if spent and asked and spent < asked / (FAR if by_steps else NEAR):
            problem = f"it trained for {_amount(role, spent)} of the {_amount(role, asked)} that it was given"
            return Outcome(problem=problem, unfinished=True, stopped_short=True)
    is_summary = result.name in log.summary
    if not (by_steps or is_summary or log.finished or result.counts.keys() & {"tokens", "flops"}):
        return Outcome(
            problem="its log does not show that it finished. Have it log its step or its tokens with each "
            f"loss, or write {RESULT_FILE} at the end"
        )
    return None


def _stale(step: float, end: float, interval: int | None) -> Outcome:
    problem = f"its last loss is from step {step:,.0f} of {end:,.0f}. {_VALIDATE_AT_THE_END}"
    return Outcome(problem=problem, interval=interval, unfinished=True)


def _interval(steps: np.ndarray) -> int | None:
    """The steps between validations, if they are regular."""
    steps = steps[steps > 1]
    if len(steps) == 1:  # 499 is the 500th step of a log that counts from zero
        step = int(steps[0])
        return step + 1 if step % 5 == 4 or step & (step + 1) == 0 else step
    gaps = np.unique(np.diff(steps))
    return int(gaps[0]) if len(gaps) == 1 and gaps[0] >= 2 and (steps[0] + 1) % gaps[0] <= 1 else None


def _overspending(step: float, end: float | None, counts: dict[str, float], request: Request) -> str:
    if end and step > FAR * (end + _slack(end, request)):
        return f"it was given {end:,.0f} steps, and went on to {step:,.0f}"
    for role, asked in ("tokens", request.tokens), ("flops", request.flops):
        if asked and counts.get(role, 0) > FAR * asked:
            return f"it was to train for {_amount(role, asked)}, and reports {_amount(role, counts[role])}"
    return ""


def _amount(role: str, count: float) -> str:
    return f"{format_count(count)} tokens" if role == "tokens" else f"{format_flops(count)} FLOPs"


def _impossible(counts: dict[str, float]) -> str:
    for role, count in counts.items():
        if not 1 <= count < 1e32:
            return f"it reports {count:g} for its {role}, which is no count"
    if counts.keys() >= {"params", "tokens", "flops"}:
        ratio = counts["flops"] / (6 * counts["params"] * counts["tokens"])
        if not _FLOPS_OVER_6ND[0] < ratio < _FLOPS_OVER_6ND[1]:
            return f"it reports FLOPs that are {ratio:.3g} times 6 × its params × its tokens"
    return ""


def _notes(log: Log, result: Result) -> tuple[str, ...]:
    notes = []
    if not result.held_out:
        notes.append("The script's log names no held-out loss, so its last training loss is used.")
    if (unit := read_header(result.name).loss_unit) != NATS:
        notes.append(f"The script's {result.name!r} is in {unit}, and is recorded as its loss.")
    rivals = [
        name
        for name, value in result.metrics.items()
        if log.is_loss(name)
        and loss_standing(name) == loss_standing(result.name)
        and not math.isclose(in_nats(name, value), result.loss, rel_tol=1e-3)
    ]
    if rivals and result.name != STATED_LOSS:
        notes.append(
            f"The script logs several held-out losses. The study goes by {result.name!r}, and keeps "
            f"{listed(rivals)} as columns of runs.csv."
        )
    return tuple(notes)


def _curve(log: Log, end: float | None) -> list[tuple[float, float]]:
    name = log.held_out or log.training
    if not name or not log.step_name:
        return []
    steps, values = log.series[name]
    last = log.last_step if log.last_step >= (end or 0) - 1 else end
    points = [
        (x / last, in_nats(name, y)) for x, y in zip(steps.tolist(), values.tolist(), strict=True) if last
    ]
    points = [(share, loss) for share, loss in points if 0 < share < 1 and 0 < loss < _HIGHEST_LOSS]
    return points[:: math.ceil(len(points) / _CURVE_POINTS) or 1]


def _counted(log: Log, request: Request) -> Outcome:
    """The counts of all its steps, however few of those it logged."""
    counts, tokens_are = log.counts_at(None), "setting"
    stated = stated_counts(log.summary)
    scale = max(1.0, log.last_step / request.steps) if log.last_step > request.steps + 1 else 1.0
    for role in ("tokens", "flops"):
        total = log.total(role)
        if total and role not in stated and request.by_steps and log.step_name:
            counts[role] = _per_step(total, request.steps) * request.steps * scale
    if "tokens" in stated or log.total("tokens"):
        tokens_are = "told" if TOLD in log.summary else "stated" if "tokens" in stated else "logged"
    result = replace(log, planned=request.steps * scale).result()
    at_end = bool(result and result.held_out and (result.step is None or result.step >= request.steps - 1))
    batch_size = log.settings.get(WHOLE_BATCH) if log.finished else None
    counted = Counted(
        last_step=log.last_step if log.step_name else 0,
        validates_at_end=at_end,
        tokens_are=tokens_are,
        batch_size=batch_size if isinstance(batch_size, float) else None,
    )
    if result and not math.isfinite(result.loss) and (TOLD in log.summary or not counts):
        return Outcome(problem="it was given up" if TOLD in log.summary else "its loss is not finite")
    return Outcome(loss=result.loss if result else None, counts=counts, counted=counted)


def _per_step(total: Series, steps: int) -> float:
    x, y = total
    if len(x) > 1:
        return float((y[-1] - y[-2]) / (x[-1] - x[-2]))
    from_zero = x[0] == steps - 1 or (y[0] % x[0] != 0 and y[0] % (x[0] + 1) == 0)
    return float(y[0] / (x[0] + from_zero))
