import gc
import logging
import os

import pytest

# Compiling vLLM's search for n-grams takes far longer than running it on these few tokens.
os.environ["NUMBA_DISABLE_JIT"] = "1"
# Numba would give the model a thread for each core again, and those spin on a busy machine.
os.environ["NUMBA_NUM_THREADS"] = "1"


def pytest_collection_finish():
    # Each collection would else walk through all of torch and vLLM.
    gc.freeze()
    # An engine keeps every step, and few of its objects ever become garbage.
    gc.set_threshold(100_000)


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def log(caplog):
    """vLLM's logger does not pass its records on to the root."""
    logger = logging.getLogger("vllm.slackwater")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
