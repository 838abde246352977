import importlib
import importlib.util
import sys
from unittest import mock

import pytest


@pytest.fixture(scope="session")
def k_diffusion():
    """The real package's samplers and wrappers. Its __init__ would import a training stack."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("k_diffusion"))
    sys.modules["k_diffusion"] = package
    unused = {
        name: mock.Mock()
        for name in ("torchvision", "torchvision.transforms")
        if name not in sys.modules
    }
    sys.modules.update(unused)  # only its image helpers need them
    try:
        for name in ("sampling", "external"):
            importlib.import_module(f"k_diffusion.{name}")
    finally:
        for name in unused:
            del sys.modules[name]
    return package
