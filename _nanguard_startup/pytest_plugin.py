"""`pytest --nanguard`: the global switch, for a test suite."""

from collections.abc import Generator
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--nanguard",
        action="store_true",
        help="fail a test if a top-level jitted call gives NaN or Inf, and name the line",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_nanguard: run this test without --nanguard's guard")
    if config.getoption("nanguard"):
        config.pluginmanager.register(_Guard(config), "nanguard-guard")


class _Guard:
    def __init__(self, config: pytest.Config) -> None:
        import nanguard

        self.nanguard = nanguard
        try:
            nanguard.enable()
        except nanguard.NanguardError as error:
            raise pytest.UsageError(str(error)) from None
        config.add_cleanup(self.stop)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        from nanguard._program import source_lines

        source_lines.claim(str(module_path))  # with --pyargs it lies in an installed package

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        from nanguard._switch import patching

        ran_elsewhere = terminalreporter.config.pluginmanager.has_plugin("dsession")  # xdist's
        if not ran_elsewhere and (message := patching.what_ran_unguarded()):
            terminalreporter.section("nanguard")
            terminalreporter.write_line(message)

    def stop(self) -> None:
        self.nanguard.disable()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if item.get_closest_marker("no_nanguard") is None:
            return (yield)
        with self.nanguard.disable():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        result = yield
        self.nanguard.sync()  # so that a late failure fails its own test
        return result
