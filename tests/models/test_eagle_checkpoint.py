"""Opening a draft head's folder. `tests/drafting` checks what heads compute."""

import pytest

from headrace.core.errors import LaunchError
from headrace.models.eagle_checkpoint import open_eagle
from headrace.models.repository import Repository
from tests.drafting.drafts import head_tensors, save_head
from tests.models.driver import load
from tests.tiny import VOCAB_SIZE


def opened(model, folder, **fields):
    save_head(folder, head_tensors("EAGLE", VOCAB_SIZE), VOCAB_SIZE, **fields)
    return open_eagle("EAGLE", Repository(folder), "auto", load(model))[1]


def test_a_head_of_a_later_version_is_refused(tiny_model, tmp_path):
    assert "fc.weight" in opened(tiny_model, tmp_path, headrace_format_version=1)
    with pytest.raises(LaunchError, match="not of version 1"):
        opened(tiny_model, tmp_path, headrace_format_version=2)
