"""The weights of a running server, read over HTTP as if they were a file."""

import http.client
import json
import os
from contextlib import closing
from typing import Any

import safetensors.torch
from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.layers.decoder import Decoder
from headrace.models.checkpoint import Checkpoint
from headrace.models.loading import fill_weights
from headrace.models.stored import Stored, settle_head

_KEY_VARIABLE = "HEADRACE_SEED_KEY"
_TIMEOUT_S = 120


def load_from_seed(model: Decoder, checkpoint: Checkpoint, host: str, port: int) -> None:
    """Only this rank's rows travel, whatever ranks the seed has."""
    seed = _Seed(host, port)
    if checkpoint.falls_back or is_quantized(checkpoint) or seed.listing["quantized"]:
        raise LaunchError(
            "--load-format remote_instance copies neither quantized weights nor those of the "
            "Transformers fallback. Load them from their files."
        )
    tensors = {name: Stored(seed, name) for name in seed.shapes}
    settle_head(model, tensors, may_untie=True)
    fill_weights(model, tensors)
    if seed.describe() != seed.listing:
        raise LaunchError("The seed's weights changed while they were copied. Start again.")


def is_quantized(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.config.codings.stored or checkpoint.config.codings.at_load)


class _Seed:
    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self.listing = self.describe()
        self.shapes = {name: tuple(shape) for name, shape in self.listing["shapes"].items()}

    def describe(self) -> dict[str, Any]:
        return json.loads(self._ask("/weight_shapes"))

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        rows = range(self.shapes[name][0])[index[0]]
        data = self._ask("/read_weight", {"name": name, "start": rows.start, "stop": rows.stop})
        return safetensors.torch.load(data)["rows"][:, *index[1:]]

    def release(self) -> None:
        pass

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        key, seed = os.environ.get(_KEY_VARIABLE), f"The seed at {self._host}:{self._port}"
        headers = {"authorization": f"Bearer {key}"} if key else {}
        method, data = ("POST", json.dumps(body)) if body else ("GET", None)
        try:
            with closing(http.client.HTTPConnection(self._host, self._port, _TIMEOUT_S)) as link:
                link.request(method, path, data, headers)
                reply = link.getresponse()
                answer = reply.read()
        except (OSError, http.client.HTTPException) as error:
            raise LaunchError(f"{seed} does not answer: {error}") from None
        if reply.status == 401:
            raise LaunchError(f"{seed} wants its admin key: put it in {_KEY_VARIABLE}.")
        if reply.status != 200:
            raise LaunchError(f"{seed} answered {reply.status}: {answer[:300]!r}")
        return answer
