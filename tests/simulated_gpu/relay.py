"""Runs the `gpu` tests on the simulated GPU from a pytest that has no GPU.

The driver must be loaded before torch, so each pytest worker keeps a second pytest alive under `run`. It sends that
one a test's id at a time, and passes on the reports that come back.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import pytest

RUN = [sys.executable, str(Path(__file__).with_name("run"))]
_CONNECTION = "SIMULATED_GPU_RELAY"


@functools.cache
def why_no_simulator():
    """Builds the simulator if need be. Returns what stopped that, or None."""
    built = subprocess.run([*RUN, "-c", "pass"], capture_output=True, text=True)
    return built.stderr.strip().splitlines()[-1] if built.returncode else None


class Relay:
    """The plugin of the pytest without a GPU."""

    def __init__(self, config):
        self.config = config
        self.process = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not item.get_closest_marker("gpu"):
            return None
        if why_no_simulator():
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU, and {why_no_simulator()}"))
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)  # what the test before kept for this one
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_unconfigure(self):
        if self.process is not None:
            self._stop()

    def _reports(self, item):
        if self.process is None:
            self._start(item.session)
        try:
            self.connection.send(item.nodeid)
            serialised = self.connection.recv()
        except (EOFError, OSError):
            failure = f"the simulated GPU's pytest stopped:\n{self._stop()}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", failure, "call")]
        return [self.config.hook.pytest_report_from_serializable(config=self.config, data=each) for each in serialised]

    def _start(self, session):
        files = dict.fromkeys(str(item.path) for item in session.items if item.get_closest_marker("gpu"))
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_ADDOPTS"}
        environment |= {_CONNECTION: str(theirs.fileno()), "SIMULATED_GPU_COUNT": "2"}
        options = ["-p", __name__, "-p", "no:cacheprovider", f"--tb={self.config.option.tbstyle}"]
        self.process = subprocess.Popen(
            [*RUN, "-m", "pytest", *options, *files],
            cwd=self.config.rootpath,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            pass_fds=[theirs.fileno()],
        )
        theirs.close()

    def _stop(self):
        """Returns the end of the process's output."""
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.process.kill()
        self.process = None
        with self.log:
            self.log.seek(0)
            return self.log.read()[-5000:]


# The hooks below are those of the pytest under `run`, which loads this module as a plugin.

_reports = []


def pytest_runtest_logreport(report):
    _reports.append(report)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    config = session.config
    connection = Connection(int(os.environ.pop(_CONNECTION)))
    os.set_inheritable(connection.fileno(), False)
    items = {item.nodeid: item for item in session.items}
    with contextlib.suppress(EOFError):
        while True:
            config.hook.pytest_runtest_protocol(item=items[connection.recv()], nextitem=None)
            connection.send([config.hook.pytest_report_to_serializable(config=config, report=r) for r in _reports])
            _reports.clear()
    return True
