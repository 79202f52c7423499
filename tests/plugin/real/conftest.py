import gc
import logging

import pytest


def pytest_collection_finish():
    # Each collection would else walk through all of torch and vLLM.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def log(caplog):
    """vLLM's logger does not pass its records on to the root."""
    logger = logging.getLogger("vllm.slackwater")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
