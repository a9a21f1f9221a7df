import contextlib
import gc
import os
import random
import secrets
from types import SimpleNamespace

import pytest
import torch

from outrider.workers.core import input_processor
from tests.tiny import save_model, save_tokenizer

for variable in ("OUTRIDER_API_KEY", "OUTRIDER_ADMIN_KEY", "VLLM_API_KEY"):  # the developer's own
    os.environ.pop(variable, None)
torch.set_num_threads(1)  # tiny models gain nothing from more, and idle ones spin beside the ranks
with contextlib.suppress(ModuleNotFoundError):  # `make gpu-check` runs without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
    settings.load_profile("seeded")

LONGEST_FILES = (
    "test_serve.py",
    "test_updates.py",
    "test_compilation.py",
    "test_cluster.py",
    "test_handoff_on_ray.py",
    "test_engine.py",
    "test_front_door.py",
)


def pytest_collection_modifyitems(items):
    """Or one worker would still be in a long file when the other has run out."""
    items.sort(key=lambda item: (*LONGEST_FILES, item.path.name).index(item.path.name))


def pytest_collection_finish():
    """Or every full collection would walk all the modules that the tests import."""
    gc.freeze()


def seed_by_name(name):
    """Workers take files in no fixed order, so nothing may draw from where the last test left off."""
    random.seed(name)
    torch.manual_seed(random.getrandbits(32))
    request_seeds = random.Random(random.getrandbits(32))
    input_processor.secrets = SimpleNamespace(randbits=request_seeds.getrandbits, token_hex=secrets.token_hex)


def pytest_fixture_setup(fixturedef):
    seed_by_name(fixturedef.argname)


def pytest_runtest_call(item):
    seed_by_name(item.name)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder that tests share, and must not change."""
    folder = tmp_path_factory.mktemp("tiny")
    save_model(folder, dtype=torch.bfloat16)
    save_tokenizer(folder)
    return folder
