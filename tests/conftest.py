import gc
import os

import pytest
import torch
import torch._functorch.config

# A test that watches or breaks the compiler needs it to run, in its subprocesses too.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
torch._functorch.config.enable_autograd_cache = False


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """Dynamo counts the recompilations of all modules together, which would tie tests up."""
    yield
    torch._dynamo.reset_code_caches()


def pytest_collection_finish():
    """Or the cycle collector walks all of torch's modules again and again."""
    gc.freeze()
    gc.set_threshold(50_000)
