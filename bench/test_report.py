"""What follows reading a study's table: every fit and diagnostic, the report, and the explorer."""

from pathlib import Path

import pytest

from isoflop.core import analyze, read_runs
from isoflop.report import write_explorer, write_report

QUICK = Path(__file__).parents[1] / "examples" / "quick"


@pytest.fixture(scope="module")
def analysis():
    return analyze(read_runs(QUICK))


@pytest.mark.benchmark(group="`analyze`, the quick study")
def test_analysis(benchmark):
    analysis = benchmark.pedantic(analyze, (read_runs(QUICK),), rounds=10, warmup_rounds=1)
    assert analysis.isoflop.intervals["a"][0] < analysis.isoflop.a < analysis.isoflop.intervals["a"][1]


@pytest.mark.benchmark(group="`write_report`, the quick study")
def test_report(benchmark, analysis, tmp_path):
    benchmark.pedantic(write_report, (analysis, tmp_path / "report.html"), rounds=5, warmup_rounds=1)
    assert (tmp_path / "report.html").read_text().count("data:image/svg+xml") >= 8


@pytest.mark.benchmark(group="`write_explorer`, the quick study")
def test_explorer(benchmark, analysis, tmp_path):
    benchmark.pedantic(write_explorer, (analysis, tmp_path / "explorer.html"), rounds=5, warmup_rounds=1)
    assert 'type="range"' in (tmp_path / "explorer.html").read_text()
