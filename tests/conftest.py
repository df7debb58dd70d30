import pytest

from bridge.hub.validate import Validator
from bridge.passes.runner import STANDING_OBSERVERS

STANDING_OBSERVERS.append(Validator)  # every conversion in a test validates the hub after each pass


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail each test that would be skipped.")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _without_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _without_skip((yield), collector.config)


def _without_skip(report, config):
    """pytest reports an expected failure as a skip too; that one stays."""
    if config.getoption("no_skips") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (--no-skips makes that a failure)"
    return report
