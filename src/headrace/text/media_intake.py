"""The intake of a model that sees or hears: placeholders grow into tokens, bound to their media."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from headrace.core.arrays import Ints
from headrace.core.errors import RequestError
from headrace.core.media import Family
from headrace.core.request import Kind, Medium
from headrace.media.messages import Greeting, Item
from headrace.media.prepared import Prepared
from headrace.text.chat import Chat
from headrace.text.intake import Intake, Job, Order
from headrace.text.marks import MARKS


class MediaIntake(Intake):
    """Takes jobs whose `media` have been prepared."""

    def __init__(self, family: Family, greeting: Greeting, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._family = family
        self._placeholders = greeting.placeholders
        self._preamble = greeting.preamble

    def accept(self, job: Job) -> list[Order]:
        if not job.media:
            return super().accept(job)
        orders = super().accept(replace(job, adapter=job.adapter or self._adapter_for(job)))
        first = orders[0].request
        bound = self._bind(first.tokens, job)
        new_tokens = first.sampling.max_new_tokens
        if "positions" in bound:  # a long video can take more positions than tokens
            room = self._ready.context_tokens - 1 - int(bound["positions"].max())
            if room < min(new_tokens, 1):
                raise RequestError(f"{self._limit()}: send a shorter video", field=job.field)
            new_tokens = min(new_tokens, room)

        def with_media(order: Order) -> Order:
            sampling = replace(order.request.sampling, max_new_tokens=new_tokens)
            return replace(order, request=replace(order.request, sampling=sampling, **bound))

        return list(map(with_media, orders))

    def _adapter_for(self, job: Job) -> str | None:
        loaded = {each.source.lora_name: each.identity for each in self._ready.adapters}
        kinds = {medium.kind for medium in job.media}
        return next((loaded.get(n) for kind, n in self._family.adapters if kind in kinds), None)

    def ids(self, job: Job) -> list[int]:
        prompt, media = job.prompt, job.media
        if not isinstance(prompt, str | Chat):
            ids = super().ids(job)
            return self._grown_ids(self._checked(ids, job.field).tolist(), job) if media else ids
        text = prompt if isinstance(prompt, str) else self._template.render(prompt)
        if self._family.transcribes:
            return self._grown_ids(self._encode(text, job.field, special=False), job)
        start = self._tokenizer.reference.bos_token
        special = job.history is None and not (start and text.startswith(start))
        if isinstance(prompt, Chat):
            text = self._preamble + text
            if media:
                self._refuse_typed_placeholders(prompt)
        ids = self._encode(self._grown(text, job) if media else text, job.field, special=special)
        return self._tokens_of(media) + ids if self._family.apart else ids

    def _token(self, item: Item) -> int:
        if isinstance(item.token, int):
            return item.token
        if (token := self._id_of(item.token)) is None:
            raise RequestError(f"the tokenizer lacks {item.token}, which media need", status=500)
        return token

    def _id_of(self, spelling: str) -> int | None:
        reference = self._tokenizer.reference
        token = reference.convert_tokens_to_ids(spelling)
        return None if token == reference.unk_token_id else token

    def _tokens_of(self, media: Sequence[Prepared]) -> list[int]:
        return [token for each in media for token in [self._token(each.item)] * each.item.count]

    def _refuse_typed_placeholders(self, chat: Chat) -> None:
        """Where a template also drops a part, the counts alone would not show the mistake."""
        typed = str([chat.messages, chat.tools, chat.variables])
        for placeholder in (*self._placeholders.values(), *MARKS.values()):
            if placeholder in typed:
                message = f"messages that hold media cannot also have {placeholder} in their text"
                raise RequestError(message, field="messages")

    def _grown(self, text: str, job: Job) -> str:
        for kind, placeholder in self._placeholders.items():
            text = text.replace(MARKS[kind], self._family.frame.format(placeholder))
        if self._family.reframes:
            video = self._placeholders["video"]
            text = text.replace(self._family.frame.format(video), video)
        kind_of = {placeholder: kind for kind, placeholder in self._placeholders.items()}
        pieces = re.split(f"({'|'.join(map(re.escape, kind_of))})", text)
        media = self._in_order([kind_of[piece] for piece in pieces[1::2]], job)
        pieces[1::2] = [medium.item.text for medium in media]
        return "".join(pieces)

    def _grown_ids(self, ids: list[int], job: Job) -> list[int]:
        if self._family.transcribes or self._family.apart:
            return self._tokens_of(job.media) + ids
        needed = Counter(self._tokens_of(job.media))
        told_apart = len(needed) == len({medium.kind for medium in job.media})
        if told_apart and all(ids.count(token) == count for token, count in needed.items()):
            return ids  # the client has run the processor's text side itself
        if self._family.reframes:
            ids = self._without_video_frames(ids)
        kind_of = {self._id_of(spelling): kind for kind, spelling in self._placeholders.items()}
        media = iter(self._in_order([kind_of[token] for token in ids if token in kind_of], job))
        grown: list[int] = []
        for token in ids:
            text = next(media).item.text if token in kind_of else None
            grown += [token] if text is None else self._encode(text, job.field, special=False)
        return grown

    def _without_video_frames(self, ids: list[int]) -> list[int]:
        text = self._family.frame.format(self._placeholders["video"])
        framed = self._tokenizer.encode(text, add_special_tokens=False)
        starts = (n for n in range(len(ids)) if ids[n : n + 3] == framed)
        dropped = {n + offset for n in starts for offset in (0, 2)}
        return [token for n, token in enumerate(ids) if n not in dropped]

    def _in_order(self, kinds: list[Kind], job: Job) -> list[Prepared]:
        """Sort the job's media as the prompt has their placeholders, and return them."""
        own = {
            kind: [each for each in job.media if each.kind == kind] for kind in self._placeholders
        }
        for kind, placeholder in self._placeholders.items():
            if kinds.count(kind) != len(own[kind]):
                raise RequestError(
                    f"the request has {len(own[kind])} of kind {kind}, but its prompt has "
                    f"{kinds.count(kind)} of {placeholder}",
                    field=job.field,
                )
        job.media[:] = [own[kind].pop(0) for kind in kinds]
        return job.media

    def _bind(self, tokens: Ints, job: Job) -> dict[str, Any]:
        """The fields of the request that say where its media lie."""
        media, bound = [], dict[str, Any]()
        free = {
            token: np.flatnonzero(tokens == token).astype(np.int32)
            for token in {self._token(each.item) for each in job.media}
        }
        for each in job.media:
            item, token = each.item, self._token(each.item)
            places, free[token] = np.split(free[token], [item.count])
            if len(places) < item.count:
                raise RequestError(f"{self._limit()}, and media cannot be cut", field=job.field)
            media.append(Medium(each.kind, item.digest, each.path, places))
        left = sum(map(len, free.values()))
        if self._family.apart and left != len(media):
            message = f"the request has {len(media)} of kind image, but {left} placeholders"
            raise RequestError(message, field=job.field)
        if left and not (self._family.transcribes or self._family.apart):
            raise RequestError(f"{job.field} has a token that only media may use", field=job.field)
        if self._family.bidirectional:
            runs = (run for medium in media for run in _runs(medium.places))
            bound["bidirectional"] = tuple(sorted((int(r[0]), int(r[-1]) + 1) for r in runs))
        if self._family.axes is not None:
            bound["positions"] = _positions(len(tokens), media, job.media)
        return bound | {"media": tuple(media)}


def _runs(places: Ints) -> list[Ints]:
    return np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)


def _positions(length: int, media: Sequence[Medium], prepared: Sequence[Prepared]) -> Ints:
    """[3, length]. What follows a picture goes on from its greatest position on any axis."""
    pairs = zip(media, prepared, strict=True)
    runs = [(run, each.item) for medium, each in pairs for run in _runs(medium.places)]
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for run, item in sorted(runs, key=lambda pair: pair[0][0]):
        assert item.grid is not None
        frames, rest = divmod(len(run), item.grid[0] * item.grid[1])
        if rest:
            raise RequestError("input_ids breaks up the tokens of a frame", field="input_ids")
        grid = np.indices((frames, *item.grid)).reshape(3, -1)
        grid[0] = grid[0].astype(np.float32) * np.float32(item.frame_gap)
        positions[:, run] = positions[0, run[0]] + grid
        positions[:, run[-1] + 1 :] += int(grid.max()) + 1 - len(run)
    return positions
