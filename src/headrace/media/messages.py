"""What an API process and its media workers say to each other."""

from typing import TypeAlias

from msgspec import Struct

from headrace.core.request import Kind


def is_signal(name: str) -> bool:
    """Whether an encoder's input holds pixels or sound, and so takes the encoder's type."""
    return "pixel_values" in name or name.endswith("input_features")


class Greeting(Struct, frozen=True, tag=True):
    """The worker has loaded the checkpoint's processor."""

    placeholders: dict[Kind, str]  # what stands for a medium in a prompt
    preamble: str  # what the processor puts before every conversation


class Task(Struct, frozen=True, kw_only=True):
    kind: Kind
    data: bytes
    varied: bool  # see `Family.varies`
    digest: bytes
    dtype: str
    path: str  # the file to write the encoder's inputs to


class Item(Struct, frozen=True, kw_only=True):
    """One run of the encoder, and the part of a prompt that stands for it."""

    digest: bytes  # also names its tensors in the file
    text: str  # replaces its placeholder
    token: int | str  # an id or its spelling; within that text, each of these gets an embedding
    count: int
    grid: tuple[int, int] | None = None  # M-RoPE: the tokens down and across a frame
    frame_gap: float = 1.0  # M-RoPE: the positions from one frame to the next
    seconds: tuple[float, float] = (0.0, 0.0)  # the part of a recording that it is


class Done(Struct, frozen=True, tag=True):
    items: list[Item]  # several only for a recording that was cut into clips


class Refusal(Struct, frozen=True, tag=True):
    message: str
    status: int = 400


Answer: TypeAlias = Greeting | Done | Refusal
