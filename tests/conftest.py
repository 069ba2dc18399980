import gc
import logging
import os

import pytest
import torch._dynamo.guards
import torch._functorch.config
from slices import mark_the_rest_long

# For a line of its log, Dynamo would empty the processor's caches after each compile.
torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
# Or pytest gives this logger a handler, for which torch then prints every graph.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True, scope="session")
def _no_cache_of_graphs():
    """A test that watches or breaks the compiler needs it to run, in its subprocesses too.

    A worker must not inherit the variable: torch would let no test turn the cache on again.
    """
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    torch._functorch.config.enable_autograd_cache = False


@pytest.fixture(autouse=True, scope="session")
def _no_workers():
    """They would not see a test's patches, and the tests fill the cores anyway."""
    os.environ["MLIRFUSE_COMPILE_WORKERS"] = "0"


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """Dynamo counts the recompilations of all modules together, which would tie tests up."""
    yield
    torch._dynamo.reset_code_caches()
    gc.collect()
    gc.freeze()  # so that each collection walks only the objects of one test


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    mark_the_rest_long(items)


def pytest_collection():
    gc.disable()  # what is imported lives on


def pytest_collection_finish():
    """Or the cycle collector walks all of torch's modules again and again."""
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
