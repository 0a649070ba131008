import pytest


@pytest.fixture(autouse=True)
def default_layout():
    """A test that sets a layout in this process must not leave it to the next."""
    yield
    import sys

    if layout := sys.modules.get("libai.parallel.layout"):
        layout.set_mesh(None)
