"""Every test sees eight CPU devices, and none touches the user's own caches or the network."""

import os
import tempfile
from pathlib import Path

import pytest

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAXDIGITS_CACHE", str(Path(tempfile.gettempdir()) / "jaxdigits-tests"))
os.environ["NO_GCE_CHECK"] = "true"

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.data_fixtures"]
