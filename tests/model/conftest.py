import pytest


def twins_format(item):
    return item.callspec.params.get("twin", "") if hasattr(item, "callspec") else ""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Has each twin written once. pytest's own order alternates between the formats, and a full twin is up to 43 GB."""
    places = [place for place, item in enumerate(items) if twins_format(item)]
    for place, item in zip(places, sorted((items[place] for place in places), key=twins_format), strict=True):
        items[place] = item
