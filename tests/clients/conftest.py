import pytest
from servers import Server

from .browser import Browser


@pytest.fixture(scope="package")
def server():
    """The demo model. It is greedy by default, since not every client has a temperature."""
    greedy = '{"temperature": 0}'
    with Server("--tensor-parallel", 2, "--dtype", "float32", "--override-generation-config", greedy) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    browser = Browser()
    yield browser
    browser.driver.quit()
