import pytest

from text_driver import Driver


@pytest.fixture(scope="module")
def driver():
    driver = Driver()
    with driver.process:
        yield driver
