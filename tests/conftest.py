"""Fixtures that tests of every package share."""

import logging
import os

# OpenMP reads this when torch is imported. Tests share their cores with the servers they start.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.tiny import tiny_checkpoint

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# `--hypothesis-profile long` draws new examples each time, and keeps failing ones for the next run.
_PHASES = set(Phase) - {Phase.explain}  # it traces every line, which takes minutes
_untimed = settings(deadline=None, suppress_health_check=list(HealthCheck), phases=_PHASES)
settings.register_profile("long", _untimed, max_examples=1000, derandomize=False)
settings.register_profile("quick", _untimed, max_examples=25, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _usual_logging():
    """An `Engine` or a command sets the package's logger for the whole process."""
    logger = logging.getLogger("headrace")
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny float32 Llama with a tokenizer. Copy it before changing it."""
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
