"""A pytest plugin that writes each test's outcome as it comes.

pytest itself prints tracebacks only at its end, so a run that is cut off would lose them.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(eq=False)
class ResultLog:
    """A file that gets a line of JSON for each test, as soon as the test ends."""

    path: Path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Log a test's outcome. Its setup and teardown are logged only if they did not pass."""
        if report.when != "call" and report.passed:
            return
        result = {
            "test": report.nodeid,
            "outcome": report.outcome,
            "seconds": round(report.duration, 1),
            "details": report.longreprtext,
        }
        with self.path.open("a") as log:
            log.write(json.dumps(result) + "\n")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--result-log", type=Path, help="a jsonl file, with a line for each test")


def pytest_configure(config: pytest.Config) -> None:
    """Empty the file that `--result-log` names, and start logging to it."""
    path = config.getoption("result_log")
    path.write_text("")
    config.pluginmanager.register(ResultLog(path))
