"""The tiers of tests. Most tests need do nothing to fall into the right one.

Tests marked `thorough` run only with `--thorough`, as they do in CI. So do the cases of a sweep that `in_tier` leaves
out. `--quick` also leaves out these:

- A test that calls `slow`, as the helpers do that start ranks or another program, or name the real model.
- All but the first case of a parametrized test that uses the `tiny` fixture, as such cases mostly train.
- A test or case marked `slow`, for what is long in another way, such as a run of random inputs.
"""

import pytest

_is_quick = _is_thorough = False


def slow(reason):
    if _is_quick:
        pytest.skip(f"not in the quick tier: {reason}")


def in_tier(cases, *, plain=None, thorough=None):
    """All of a list or dict of cases with `--thorough`. Otherwise those that are `plain`, or are not `thorough`.

    Unlike a mark, it also shortens a fixture that runs all of the cases in one launch.
    """
    unknown = [name for name in plain or thorough if name not in cases]
    assert not unknown, f"there are no such cases: {unknown}"
    kept = [name for name in cases if _is_thorough or (name in plain if plain else name not in thorough)]
    return {name: cases[name] for name in kept} if isinstance(cases, dict) else kept


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests on models of several gigabytes")
    parser.addoption("--thorough", action="store_true", help="also run the tests marked thorough, as CI does")
    parser.addoption("--quick", action="store_true", help="run only the quick tier, which tests/tiers.py describes")


def pytest_configure(config):
    global _is_quick, _is_thorough
    _is_quick, _is_thorough = config.getoption("quick"), config.getoption("thorough")
    if _is_quick:
        config.option.reportchars = "fE"  # no list of skips


@pytest.hookimpl(trylast=True)  # after -k, so that a case that is asked for runs
def pytest_collection_modifyitems(config, items):
    kept, left_out, seen = [], [], set()
    for item in items:
        test = (item.parent.nodeid, item.originalname)
        is_slow = item.get_closest_marker("slow") or (test in seen and "tiny" in item.fixturenames)
        if (_is_quick and is_slow) or (item.get_closest_marker("thorough") and not _is_thorough):
            left_out.append(item)
        else:
            kept.append(item)
            seen.add(test)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept
