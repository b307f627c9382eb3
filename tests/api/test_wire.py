"""Between Headrace's processes, bytes become one of the typed messages or an error."""

import os
import pickle

import numpy as np
import pytest
from msgspec import DecodeError, msgpack

from headrace.core.messages import Command, Submit
from headrace.core.wire import Codec
from tests.harness import request


def test_nothing_but_typed_messages_and_plain_arrays_is_decoded(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    codec = Codec(Command)
    whole = codec.encode(Submit([request([5, 6])]))
    assert codec.decode(whole).requests[0].tokens.tolist() == [5, 6]
    plain = msgpack.encode((np.dtype(np.int32).char, (2,)))[1:]
    objects = whole.replace(plain, msgpack.encode(("O", (1,)))[1:])
    for data in (pickle.dumps(Maker()), objects, whole[:-1], msgpack.encode({"type": "Exec"})):
        with pytest.raises(DecodeError):
            codec.decode(data)
    assert not (tmp_path / "made").exists()
