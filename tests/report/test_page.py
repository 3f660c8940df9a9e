import html
import re
from base64 import b64decode
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from isoflop.core import InputError, advise, analyze, compare, fit_law, read_runs
from isoflop.core.errors import option
from isoflop.core.findings import format_count
from isoflop.core.study_format import Confirmation
from isoflop.report import write_comparison, write_report
from isoflop.report.wording import prose
from tests.core.sizing import synthetic
from tests.core.test_experts_and_scores import routed


@pytest.fixture
def page(tmp_path):
    """What a page holds, less its styles and scripts."""

    def written(analysis, **options):
        write_report(analysis, tmp_path / "report.html", **options)
        return re.sub(r"(?s)<(style|script id|script type).*?</(style|script)>", "", whole(tmp_path))

    return written


def whole(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def headline(text):
    return html.unescape(re.search("<h1.*?>(.*)</h1>", text)[1])


def plots(text):
    """Each must be well-formed, or a browser shows nothing."""
    found = re.findall(r'(?s)data-name="(.*?)".*?base64,(.*?)"', text)
    return {name: ElementTree.fromstring(b64decode(data)) for name, data in found}


def test_the_answer_comes_first_for_the_budget_asked_and_nothing_is_fetched(page):
    text = page(synthetic.study(), at=2e14)
    best = advise(synthetic.study(), 2e14).best
    assert f"For 2e14 FLOPs, train about {format_count(best.params)} parameters" in headline(text)
    sections = re.findall('<(?:h2|details) id="(.*?)"', text)
    assert sections == ["evidence", "explore", "exponent", "diagnostics", "set-up", "runs"]
    assert "Your prediction" in text and "Kaplan" in text
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.*?)"', text))
    assert list(plots(text))[:2] == ["forecast", "valleys"] and "dotted" not in text


def test_a_confirmation_leads_and_each_warning_is_said_once(page):
    rows = synthetic.study_rows(noise=0.03)
    analysis = analyze(rows[rows["params"] > 2e4], resamples=100)
    run = {"run": "r", "size": "64x3x2", "flops": 3e13, "beyond": 10, "params": 2e5, "tokens": 2e7}
    test = Confirmation(**run, fitted_runs=16, predicted=1.02, interval=(0.9, 1.1), recorded=1, loss=1.0)
    source = analysis.table.source | {"confirmations": [test.to_dict()]}
    text = page(synthetic.with_table(analysis, source=source))
    assert headline(text) == "At 10× the largest budget, the forecast was 2.0% too high, inside its interval"
    assert len(analysis.warnings) >= 3 and "`" not in text
    for notice in (*analysis.warnings, *advise(analysis).warnings):
        assert text.count(prose(notice.message)) == 1


@pytest.mark.parametrize(
    "table",
    [
        lambda: read_runs(synthetic.study_rows(), max_loss=0.1),
        lambda: read_runs(synthetic.study_rows().head(1)),
        lambda: read_runs(synthetic.study_rows().head(3)),
        lambda: replace(read_runs(synthetic.table_rows()), counts=False),
    ],
    ids=["no rows", "one run", "one valley", "not counts"],
)
def test_runs_that_give_no_answer_still_give_a_report(page, table):
    text = page(analyze(table(), resamples=0))
    assert "do not yet say" in headline(text) and 'id="explorer"' not in text


@pytest.mark.parametrize(
    ("columns", "at"), [(["params"], "10B parameters"), (["params", "tokens"], "1.2e21 FLOPs")]
)
def test_a_ladder_gives_its_loss(page, columns, at):
    N = np.geomspace(1e7, 1e9, 8)
    rows = pd.DataFrame({"params": N, "tokens": 20 * N, "loss": 1.7 + 400 * N**-0.3})
    text = page(analyze(rows[[*columns, "loss"]], resamples=50))
    assert headline(text).startswith(f"For {at}, expect a loss near 2.")
    assert {"forecast", "residuals"} <= plots(text).keys() and "<th>Residual</th>" in text
    assert not re.search(r"\bnan\b", re.sub('base64,.*?"', "", text))


def test_a_users_text_stays_text(page, tmp_path):
    name = "</script><script>alert(1)</script> $x^$ {{ 7*7 }} \x1b 名"
    rows = synthetic.study_rows(data=name).assign(run=lambda rows: name + rows["run"])
    analysis = analyze(rows, resamples=0)
    text = page(synthetic.with_table(analysis, source={"name": name}, loss_unit=name[-30:]))
    assert "<script>alert" not in whole(tmp_path) and len(plots(text)) >= 8
    assert text.count("&lt;script&gt;alert(1)") > 24


def test_every_row_left_out_is_listed(page):
    rows = pd.concat([synthetic.table_rows()] * 2, ignore_index=True).head(40)
    rows.loc[[*range(0, 30, 2), 35, 36, 37], "loss"] = None
    text = page(analyze(rows, resamples=0))
    assert f"Rows {', '.join(map(str, range(1, 30, 2)))}, 36 to 38" in text


def test_options_are_shown_as_code():
    message = f"<b> See {option('max_loss')}, {option('run', '<x>')} or {option('unique_tokens', 4e7)}."
    assert prose(message) == (
        "&lt;b&gt; See <code>max_loss</code>, <code>run=&#39;&lt;x&gt;&#39;</code> or "
        "<code>unique_tokens=4e7</code>."
    )


def test_a_law_of_your_own_has_a_page(page):
    rows = synthetic.table_rows().rename(columns={"params": "$N/<i>"})
    bounds = {"E": (0, 3), "A": (1, 1e5), "B": (1, 1e5), "a": (0.1, 1)}
    fit = fit_law("E + A/N^a + B/tokens^a", rows, bounds, columns={"N": "$N/<i>"}, resamples=50)
    at = {"N": 1e10, "tokens": 2e11}
    text = page(fit, at=at)
    assert list(plots(text)) == ["predicted", "backtest", "residuals-n", "residuals-tokens"]
    assert f"{fit.values['E']:.6g}" in text and f"The law gives {fit.predict(at):#.4g}" in text
    assert "Back-test" in text and "95%" not in text and "<i>" not in text
    with pytest.raises(InputError, match="a dict of its inputs"):
        page(fit, at=1e22)


@pytest.mark.parametrize(("factor", "lead"), [(1, "the runs cannot tell"), (0.9, "new is the best at")])
def test_a_comparison_leads_with_its_verdict(tmp_path, monkeypatch, factor, lead):
    monkeypatch.setattr("isoflop.report.outputs.COMPARISON_PLOTS", {})
    rows = synthetic.table_rows()
    both = compare(rows, rows.assign(loss=factor * rows["loss"]), names=["old", "new"], resamples=0)
    write_comparison(both, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert lead in page.partition("<h1>")[2].partition("</h1>")[0] and "95%" not in whole(tmp_path)


def test_fit_law_writes_its_page_and_may_replace_it(isoflop, tmp_path):
    synthetic.table_rows().to_csv(tmp_path / "runs.csv", index=False)
    flags = "--bounds", "A=1:1e3,a=0:1", "--resamples", 0, "--at", "params=1e10", "--out", tmp_path
    for _ in range(2):
        assert isoflop("fit-law", tmp_path / "runs.csv", "A/params^a", *flags).code == 0
    assert "At params = 1e10" in (tmp_path / "law.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("tokens", [True, False])
def test_runs_with_several_numbers_of_experts_are_held_against_their_law(page, tokens):
    rows = routed() if tokens else routed().query("tokens == 1e9")[["params", "num_experts", "loss"]]
    text = page(analyze(rows, resamples=20))
    assert "above the law for experts" in text and "residuals" in plots(text)
    assert set(re.findall(r"<td>[-+]([\d.]+)%</td>", text)) == {"0.00"}
    assert ("Every model has 128 experts" in text) == tokens


def test_an_outlier_is_named_in_its_warning():
    rows = synthetic.study_rows()
    rows.loc[8, "loss"] *= 1.2
    [notice] = (x for x in analyze(rows, resamples=0).warnings if x.code == "contradicted")
    assert "32/2/1@3e+11 in row 9 (+" in notice.message
