"""The tiers of tests. Most tests need do nothing to fall into the right one.

Tests marked `thorough` run only with `--thorough`, as they do in CI. `--quick` also leaves out these:

- A test that calls `slow`, as the helpers do that start ranks or another program, or name the real model.
- All but the first case of a parametrized test that uses the `tiny` fixture, as such cases mostly train.
- A test or case marked `slow`, for what is long in another way, such as a run of random inputs.
"""

import pytest

_is_quick = False


def slow(reason):
    if _is_quick:
        pytest.skip(f"not in the quick tier: {reason}")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests on models of several gigabytes")
    parser.addoption("--thorough", action="store_true", help="also run the tests marked thorough, as CI does")
    parser.addoption("--quick", action="store_true", help="run only the quick tier, which tests/tiers.py describes")


def pytest_configure(config):
    global _is_quick
    _is_quick = config.getoption("quick")
    if _is_quick:
        config.option.reportchars = "fE"  # no list of skips


@pytest.hookimpl(trylast=True)  # after -k, so that a case that is asked for runs
def pytest_collection_modifyitems(config, items):
    is_thorough = config.getoption("thorough")
    kept, left_out, seen = [], [], set()
    for item in items:
        test = (item.parent.nodeid, item.originalname)
        is_slow = item.get_closest_marker("slow") or (test in seen and "tiny" in item.fixturenames)
        if (_is_quick and is_slow) or (item.get_closest_marker("thorough") and not is_thorough):
            left_out.append(item)
        else:
            kept.append(item)
            seen.add(test)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept
