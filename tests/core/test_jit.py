import gc
import logging
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core.caching import CacheImpl

from isoflop.core.jit import compiler as jit
from isoflop.core.jit.compiler import in_parallel

CALLEE = "from isoflop.core.jit.compiler import helper\n@helper\ndef number():\n    return {}\n"
CALLER = """
import logging
from callee import number
from isoflop.core.jit.compiler import kernel
logging.basicConfig(level=logging.INFO)
@kernel
def answer():
    return number()
print(answer())
"""
RENAMED = r"""
import re
from importlib.machinery import SourceFileLoader as Loader
def get_code(self, name, usual=Loader.get_code):
    text = self.get_data(self.path) if name.startswith("numba.") else b""
    text, changes = re.subn(rb"\b(get_call_template|rtsys|_cache|alloca_once|for_range)\b", rb"\1_2", text)
    return self.source_to_code(text, self.path) if changes else usual(self, name)
Loader.get_code = get_code
import numpy as np
from isoflop.kernels.cpu.matmul import product
a, c = np.ones((2, 3, 3), np.float32)
product(a, a, c)()
print(c.sum())
"""
QUICK = Path(__file__).parents[2] / "examples" / "quick"
EVERY_KERNEL = f"""
import numpy as np
from numba.core.runtime import rtsys
from isoflop import core
core.analyze(core.read_runs({str(QUICK)!r}), valley_method="spline", valley_resampling="runs")
x = np.geomspace(1, 100, 30_000)
core.fit_power_law(x[::3000], 1 + 1 / x[::3000])
core.size_model(compute=1e20 * x)
core.inference_aware_optimum(2 + x[:, None] / 100, [1e9, 1e12])
core.inference_aware_optimum(2 + x / 100, 1e12)
print(rtsys._init)
"""
FIRST_USE = f"""
import os, pathlib
from isoflop import core
from isoflop.core.solver.first_use import compiling_solvers
for _ in range(2):
    with compiling_solvers() as is_first_use:
        print(is_first_use)
print(len(list(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*.nbc"))))
core.analyze(core.read_runs({str(QUICK)!r}))
"""


def test_a_kernel_compiles_once_says_so_follows_its_callee_and_mends_its_cache(tmp_path):
    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-B", "caller.py"],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        return int(done.stdout), "Compiling" in done.stderr

    (tmp_path / "caller.py").write_text(CALLER)
    (tmp_path / "callee.py").write_text(CALLEE.format(1))
    assert [run(), run()] == [(1, True), (1, False)]
    (tmp_path / "callee.py").write_text(CALLEE.format(2))
    assert run() == (2, True)
    for damaged in ("*.nbc", "*.nbi"):
        for file in tmp_path.rglob(damaged):
            file.write_bytes(b"")
        assert [run(), run()] == [(2, True), (2, False)]


def test_a_kernel_runs_with_nowhere_to_cache_it(monkeypatch, caplog):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    jit._announce.cache_clear()
    with caplog.at_level(logging.INFO, logger="isoflop"):
        assert jit.kernel(lambda x: x + 1)(1) == 2
    assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    "name", ["FunctionCache", "NullCache", "Cache._index_key", "Cache._load_overload", "Cache._save_overload"]
)
def test_a_kernel_runs_when_numba_has_lost_a_private_name(monkeypatch, name):
    monkeypatch.delattr(f"numba.core.caching.{name}")
    cache = runpy.run_path(jit.__file__, run_name=jit.__name__)
    compiled = numba.njit(lambda x: x + 1)
    cache["cache_on_disk"](compiled, __file__)
    assert compiled(1) == 2


def test_the_lean_compiler_is_not_left_for_numbas_own(caplog):
    second = jit.helper(lambda x: x[1])
    with caplog.at_level(logging.DEBUG, logger="isoflop"):
        assert numba.njit(**jit._OPTIONS)(lambda x: second(x) + x[0])(np.array([1.0, 2.0])) == 3
    assert "pipeline_class" in jit._OPTIONS and "Numba's own compiler" not in caplog.text and gc.isenabled()


@pytest.mark.parametrize("name", ["_KernelLibrary", "_HelperLibrary._finalize_final_module"])
def test_numbas_own_compiler_takes_over_where_the_lean_one_breaks(monkeypatch, caplog, name):
    monkeypatch.setattr(f"isoflop.core.jit.pipeline.{name}", None)
    second = jit.helper(lambda x: x[1])
    with caplog.at_level(logging.DEBUG, logger="isoflop"):
        assert numba.njit(**jit._OPTIONS)(lambda x: second(x) + x[0])(np.array([1.0, 2.0])) == 3
    assert "Numba's own compiler" in caplog.text


def test_every_kernel_of_core_loads_from_disk_without_numbas_run_time_library():
    """A kernel that needed the library would kill the process."""
    for _ in "compile", "load":
        done = subprocess.run([sys.executable, "-c", EVERY_KERNEL], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stdout == "False\n"


def test_a_first_use_compiles_in_two_processes_all_that_an_analysis_needs(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", FIRST_USE], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "False", "3"], done.stderr
    assert len(list(tmp_path.rglob("*.nbc"))) == 3


def test_a_training_kernel_runs_when_numba_has_renamed_its_private_names(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", RENAMED], env=environment, capture_output=True, text=True)
    assert done.stdout == "27.0\n", done.stderr


def test_only_core_jit_names_what_is_private_to_numba():
    private = re.compile(r"numba\.core|cgutils|rtsys|\._cache\b|get_call_template")
    root = Path(__file__).parents[2]
    files = [file for name in ("core", "kernels", "trainer") for file in (root / name).rglob("*.py")]
    assert {file.parent for file in files if private.search(file.read_text())} == {root / "core/jit"}


@pytest.mark.parametrize(("count", "grain"), [(0, 1), (1, 1), (1000, 1), (1000, 300), (5, 100)])
def test_parallel_slices_cover_everything_once(monkeypatch, count, grain):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    seen = []
    in_parallel(lambda start, stop: seen.extend(range(start, stop)), count, grain=grain)
    assert sorted(seen) == list(range(count))


def test_an_error_in_a_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda start, stop: 1 / start, 10)
