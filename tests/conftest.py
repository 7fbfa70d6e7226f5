import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")
os.environ["MPLBACKEND"] = "Agg"
os.environ["OMP_NUM_THREADS"] = "1"  # for subprocesses: the suite runs one worker on each core
torch.set_num_threads(1)

WITH_OLDEST_VERSIONS = sys.version_info < (3, 11)
collect_ignore = ["integrations/test_trl.py"] if WITH_OLDEST_VERSIONS else []


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the imported libraries: each full pass over them would take half a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Run the files with the longest tests first, so that no worker is left alone with one at the end."""
    longest = ("test_ranks", "test_lightning", "test_interrupts", "test_rules", "test_flow", "test_random_models")
    items.sort(key=lambda item: item.path.stem not in longest)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if WITH_OLDEST_VERSIONS and error.name in ("peft", "trl", "datasets"):
            pytest.skip(f"the oldest versions come without {error.name}")
        raise


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
