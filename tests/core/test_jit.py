import logging
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numba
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
from isoflop.kernels.cpu.matmul import matmul
a, c = np.ones((2, 3, 3), np.float32)
matmul(a, a, c, False, False, False)
print(c.sum())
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
    cache = runpy.run_path(jit.__file__)
    compiled = numba.njit(lambda x: x + 1)
    cache["cache_on_disk"](compiled, __file__)
    assert compiled(1) == 2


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
