import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """Dynamo counts the recompilations of all modules together, which would tie tests up."""
    yield
    torch._dynamo.reset_code_caches()


def pytest_collection_finish():
    """Or the cycle collector walks all of torch's modules again and again."""
    gc.freeze()
    gc.set_threshold(50_000)
