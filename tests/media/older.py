"""Lets media tests run on a GPU host whose Transformers is too old to serve media.

Its encoders are the same. Its processors lay videos out otherwise, so those are left out.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import transformers

IS_OLDER = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)


def skip_if_older():
    if IS_OLDER:
        pytest.skip("a server takes media only with Transformers 5.27 or newer")


@contextmanager
def tolerated():
    with ExitStack() as stack:
        if IS_OLDER:
            stack.enter_context(patch("headrace.core.media._missing_packages", list))
        yield


def _report_replacements(process):
    def reporting(self, text, return_text_replacement_offsets=False, **given):
        inputs = process(self, text, **given)
        if return_text_replacement_offsets:
            grown = self.tokenizer.decode(inputs["input_ids"][0])
            inputs["text_replacement_offsets"] = [[{"replacement": grown}]]
        return inputs

    return reporting


if IS_OLDER:
    _PHI = transformers.Phi4MultimodalProcessor
    _PHI.__call__ = _report_replacements(_PHI.__call__)
