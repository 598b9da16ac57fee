import gc
import os
import site
from pathlib import Path

import pytest

# The suite runs in several processes, and tiny tensors gain nothing from threads.
for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

# A run with code puts a signing key in the home folder. This one lasts, as Matplotlib's cache does.
_HOME = Path(__file__).resolve().parents[1] / ".pytest_cache" / "home"
_HOME.mkdir(parents=True, exist_ok=True)
os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
os.environ.update(HOME=str(_HOME), USERPROFILE=str(_HOME))


@pytest.fixture(autouse=True, scope="module")
def cheap_garbage_collection():
    """A fit may start with a full collection, which would spend 0.2 s on the imported modules."""
    gc.freeze()
    yield
    gc.unfreeze()
