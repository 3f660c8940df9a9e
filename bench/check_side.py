"""One side of `make bench-check`: a pytest plugin that times a case whenever check.py asks.

It takes pytest-benchmark's place, whose fixture would time all of a case's rounds in one go.
"""

import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

TURN_SECONDS = 0.02  # a shorter call is repeated to fill a turn


def pytest_addoption(parser):
    parser.addoption("--connection", type=int, help="the file descriptor that leads to check.py")


def pytest_configure(config):
    import isoflop.core

    if not Path(isoflop.core.__file__).is_relative_to(sys.prefix):
        raise pytest.UsageError(f"This side would time the wrong code: {isoflop.core.__file__}")
    config.addinivalue_line("markers", "benchmark: as in pytest-benchmark")
    config.pluginmanager.register(Side(Connection(config.getoption("connection"))))


class Side:
    """Sends its cases and broken files, and is told which cases to run.

    For each it then sends "ready", a time for every turn that it is given, and an outcome.
    """

    def __init__(self, connection):
        self.connection, self.outcome, self.broken = connection, "passed", []

    def pytest_collectreport(self, report):
        if report.failed:
            self.broken.append(report.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        cases = {item.nodeid: item for item in items if "benchmark" in item.fixturenames}
        self.connection.send((list(cases), self.broken))
        items[:] = [cases[name] for name in self.connection.recv()]

    @pytest.fixture
    def benchmark(self):
        return Benchmark(self.connection)

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self.outcome = report.outcome
        if report.when == "teardown":
            self.connection.send(self.outcome)
            self.outcome = "passed"


def fall_quiet():
    """Wait for BLAS's and OpenMP's threads, which spin after their work and would slow the other side."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


class Benchmark:
    """As much of pytest-benchmark's fixture as the cases use."""

    disabled, stats = False, None

    def __init__(self, connection):
        self.connection, self.extra_info = connection, {}

    def __call__(self, target, *args, **kwargs):
        return self.pedantic(target, args, kwargs)

    def pedantic(self, target, args=(), kwargs=None, setup=None, teardown=None, **rounds):
        def call():
            positional, named = (setup and setup()) or (args, kwargs or {})
            began = time.perf_counter()
            result = target(*positional, **named)
            seconds = time.perf_counter() - began
            if teardown:
                teardown(*positional, **named)
            return seconds, result

        result = call()[1]  # compiles, and fills caches
        self.connection.send("ready")
        while self.connection.recv():
            total = calls = 0
            while total < TURN_SECONDS:
                total, calls = total + call()[0], calls + 1
            fall_quiet()
            self.connection.send(total / calls)
        return result
