import pytest


@pytest.fixture(autouse=True)
def default_layout():
    """A test that sets a layout in this process must not leave it to the next."""
    yield
    import sys

    if dist := sys.modules.get("libai.utils.distributed"):
        dist.set_mesh(dist.build_mesh({}))
