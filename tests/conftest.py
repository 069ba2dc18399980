import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """Dynamo counts the recompilations of all modules together, which would tie tests up."""
    yield
    torch._dynamo.reset_code_caches()
