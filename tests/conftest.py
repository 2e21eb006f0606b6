import gc
import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    gc.freeze()  # Excludes PyTorch's import-time objects from every later garbage collection.


def pytest_unconfigure():
    gc.unfreeze()  # Extension modules report frozen objects as leaks at exit.


@pytest.fixture(scope="session", autouse=True)
def use_temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEADYLEARN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def default_to_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("steadylearn.engine.device.select_default_device", lambda: "cpu")
        yield


@pytest.fixture
def downloaded_models(monkeypatch):
    """Replace hub downloads with seeded weights, and return the list of downloaded model names."""
    import timm
    import torch

    create_model, downloaded_names = timm.create_model, []

    def create_offline(name, pretrained, **options):
        downloaded_names.extend([name] * pretrained)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(pretrained)
            return create_model(name, False, **options)

    monkeypatch.setattr(timm, "create_model", create_offline)
    return downloaded_names
