import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def cheap_garbage_collection():
    """A fit may start with a full collection, which would spend 0.2 s on the imported modules."""
    gc.freeze()
    yield
    gc.unfreeze()
