import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

from bench.fit_baselines import scipy_search
from isoflop.core import InputError, fit_law, fit_surface, load_law
from isoflop.core.solver.formula import Formula
from isoflop.core.solver.general import evaluate
from isoflop.core.solver.tape import Tape
from tests.core.fits.examples import grid, sweep, triple

BOUNDS = {"E": (0, 3), "A": (1, 1e5), "alpha": (0.01, 2), "gamma": (0, 1)}
TRUTH = {"E": 1.7, "A": 300.0, "alpha": 0.3, "gamma": 0.12}
TEXT = "E + A / (params^alpha * experts^gamma)"


def mine(params, experts, E, A, alpha, gamma):
    return E + A / (params**alpha * experts**gamma)


def with_math(gamma, params, E, experts, A, alpha, unused=3):
    return E + A * math.exp(-alpha * math.log(params)) / max(experts, 1) ** gamma


def with_a_branch(E, A, experts, params, alpha, gamma):
    if experts == 1:
        return E + A / params**alpha
    return E + A / (params**alpha * experts**gamma)


def with_scipy(params, experts, E, A, alpha, gamma):
    return E + A * np.exp(-special.xlogy(alpha, params)) / experts**gamma


def runs(noise=0.003):
    N, X = (x.ravel() for x in np.meshgrid(np.geomspace(1e7, 1e10, 7), [1, 4, 16, 64]))
    loss = mine(N, X, **TRUTH) * np.random.default_rng(0).lognormal(0, noise, N.size)
    return pd.DataFrame({"params": N, "experts": X, "loss": loss})


def test_exact_runs_give_back_the_constants():
    fit = fit_law(mine, runs(0), BOUNDS, resamples=0)
    assert fit.values == pytest.approx(TRUTH, rel=1e-7) and not fit.warnings
    assert fit.predict({"params": 1e12, "experts": 8}) == pytest.approx(mine(1e12, 8, **TRUTH))


@pytest.mark.parametrize(
    ("function", "speed"),
    [(TEXT, "traced"), (with_math, "traced"), (with_a_branch, "compiled"), (with_scipy, "python")],
)
def test_every_way_to_write_a_law_gives_the_same_fit(function, speed, tmp_path):
    usual, fit = (fit_law(f, runs(), BOUNDS, resamples=40) for f in (mine, function))
    assert (fit.speed, "slower" in fit.warnings) == (speed, speed == "python")
    assert fit.objective == pytest.approx(usual.objective, rel=1e-8)
    assert_allclose(fit.predict_interval(runs()), usual.predict_interval(runs()), rtol=1e-3)
    fit.save(tmp_path / "law.json")
    if speed != "traced":
        with pytest.raises(InputError, match="function"):
            load_law(tmp_path)
    loaded = load_law(tmp_path, None if speed == "traced" else function)
    assert_allclose(loaded.predict(runs()), fit.predict(runs()), rtol=1e-13)
    assert loaded.to_dict() == fit.to_dict()


@pytest.mark.parametrize("objective", ["huber", "squared", "log-squared"])
def test_the_surface_as_a_formula_is_the_built_in_one(objective):
    bounds = {"E": (0, 3), "A": (0, 1e6), "B": (0, 1e6), "alpha": (0.01, 2), "beta": (0.01, 2)}
    fit = fit_law(
        "L(N, D) = E + A/params^alpha + B/tokens^beta", sweep(), bounds, objective=objective, resamples=300
    )
    built_in = fit_surface(*triple(sweep()), objective=objective, resamples=300)
    assert fit.objective == pytest.approx(built_in.objective, rel=1e-7)
    assert fit.intervals["alpha"] == pytest.approx(built_in.intervals["alpha"], rel=0.01)
    assert fit.scale == "flops" and fit.backtest.inside >= len(fit.backtest.runs) - 1


@pytest.mark.parametrize("seed", range(3))
def test_it_never_ends_above_scipy(seed):
    N, D, loss = grid(0.01, seed)
    bounds = {"E": (0, 3), "A": (1, 1e6), "B": (1, 1e6), "alpha": (0.05, 1), "beta": (0.05, 1), "c": (-2, 2)}

    def law(N, D, E, A, B, alpha, beta, c):
        return E + A / N**alpha + B / D**beta + c / (1 + np.log(D / N) ** 2)

    fit = fit_law(law, pd.DataFrame({"N": N, "D": D, "loss": loss}), bounds, resamples=0)
    assert fit.objective <= scipy_search(law, (N, D), loss, bounds, 4).cost * (1 + 1e-9)


@pytest.mark.parametrize(
    "text",
    [
        "a * x^b + sqrt(a + x) - log10(b * x) + 5",
        "tanh(a - x) + abs(b - x) + (a - x)^2 + (x - 9 * b)^-2 + 2",
        "where(x < a, a * x, b^x) + min(a, x) * max(b, x) + log1p(a) + expm1(-b) + 1",
        "a * (x - min(x, 1))^b + (x >= b) + 1",
    ],
)
def test_the_kernels_values_and_derivatives_are_numpys(text):
    x, formula = np.linspace(0.11, 3, 40), Formula(text)
    loss = formula({"x": x, "a": 1.3, "b": 0.7})
    assert_allclose(
        evaluate(Tape(lambda a, b: formula({"x": x, "a": a, "b": b}), 2, 40), np.array([1.3, 0.7])),
        loss,
        rtol=1e-12,
    )
    bounds = {"a": (1.29, 1.32), "b": (0.69, 0.705)}
    fit = fit_law(text, pd.DataFrame({"x": x, "loss": loss}), bounds, resamples=0)
    assert fit.values == pytest.approx({"a": 1.3, "b": 0.7}, rel=1e-9)


def test_constants_that_the_data_do_not_determine_are_named():
    fit = fit_law("E + A * c / params^alpha / experts^gamma", runs(), BOUNDS | {"c": (0.1, 10)}, resamples=50)
    assert (
        fit.undetermined == ("A", "c") and fit.intervals["c"] == (0.1, 10) and "undetermined" in fit.warnings
    )
    assert fit_law(mine, runs(0).query("experts == 1"), BOUNDS, resamples=0).undetermined == ("gamma",)
    assert fit_law(mine, runs(), BOUNDS | {"E": 1.7}, resamples=50).undetermined == ()


def test_runs_are_resampled_whole_and_named_runs_held_out():
    frame = runs().assign(
        name=lambda t: t.params.map("{:.0e}".format),
        split=lambda t: np.where(t.experts > 20, "test", "train"),
    )
    fit = fit_law(mine, frame, BOUNDS, run="name", resamples=50)
    assert fit.resampling == "runs"
    assert len(fit_law(mine, frame, BOUNDS, hold_out="split=test", resamples=0).backtest.runs) == 7


def test_a_broken_power_law_finds_its_break():
    C = np.geomspace(1e15, 1e22, 30)
    loss = 1.2 + 50 / C**0.08 / (1 + (C / 3e18) ** 2) ** 0.06
    fit = fit_law(
        "broken-power", pd.DataFrame({"flops": C, "loss": loss}), columns={"x": "flops"}, resamples=0
    )
    assert (fit.values["at"], fit.values["change"]) == pytest.approx((3e18, 0.12), rel=1e-3)
    assert fit.predict(pd.DataFrame({"flops": C})) == pytest.approx(loss)


@pytest.mark.parametrize(
    ("law", "change", "message"),
    [
        (TEXT.replace("experts", "width"), {}, "'width', which is neither a column"),
        (TEXT, {"E": (3, 0)}, "'E' are reversed"),
        (TEXT, {"E": (0, math.inf)}, "must be finite"),
        (TEXT, {"E": "low"}, "two numbers"),
        (TEXT, {"beta": (0, 1)}, "does not use 'beta'"),
        (f"log(-params) + {TEXT}", {}, "gives NaN where params = 1e\\+07"),
        (lambda params, E, A, alpha, gamma: params.no_such_thing, {}, "AttributeError"),
        (f"__import__('os').getcwd() + {TEXT}", {}, "cannot hold"),
        (f"params.real + {TEXT}", {}, "cannot hold"),
        (f"exp(1, 2) + {TEXT}", {}, "exp takes 1 argument"),
        (f"{TEXT} +", {}, "is not a formula"),
        ("-" * 3000 + TEXT, {}, "is not a formula"),
    ],
)
def test_a_bad_law_names_its_cause(law, change, message):
    with pytest.raises(InputError, match=message):
        fit_law(law, runs(), BOUNDS | change, resamples=0)


def test_the_command(isoflop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = runs().rename(columns={"loss": "val/loss", "experts": "expert count"})
    frame.loc[3, "val/loss"] = np.nan
    frame.to_csv("runs.csv", sep=";", index=False)
    command = [
        "fit-law",
        "runs.csv",
        TEXT.replace("experts", "`expert count`"),
        "--loss",
        "val/loss",
        "--resamples",
        50,
    ]
    command += [
        "--bounds",
        "E=0:3,A=1:100K",
        "--bounds",
        "alpha=0.01:2,gamma=0:1",
        "--at",
        "params=70B,expert count=8",
    ]
    result = isoflop(*command, "--json", "--out", "out")
    assert result.json()["prediction"]["loss"] == pytest.approx(mine(7e10, 8, **TRUTH), rel=0.01)
    assert "1 row is left out" in result.err and json.loads(Path("out/law.json").read_text())["formula"]
    assert "Back-test" in isoflop(*command, "--out", "out").out
    assert "--force" in isoflop(*command, "--out", "out", "--objective", "squared").err
