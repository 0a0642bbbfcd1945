import os
import tempfile

import pytest

# Set before anything imports the product, and inherited by every worker.
_home = tempfile.TemporaryDirectory(prefix="autokernel-tests-")
for _name in ("XDG_STATE_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "TRITON_CACHE_DIR"):
    os.environ[_name] = os.path.join(_home.name, _name.lower())


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="module")
def interpreter():
    from triton_hosts import hosted

    yield from hosted("1")


@pytest.fixture(scope="module")
def compiler():
    from triton_hosts import hosted

    yield from hosted("0")
