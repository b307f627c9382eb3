"""The native request and reply, which `/generate` and `Engine.generate` share."""

import base64
import secrets
import time
from typing import Annotated, Any, TypeAlias

from msgspec import Meta

from headrace.core.arrays import Ints
from headrace.core.errors import RequestError
from headrace.core.media import KINDS
from headrace.core.request import Kind
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Delta, Position, Sequence
from headrace.engine.api.sessions import SessionParams
from headrace.text.bootstrap import Bootstrap
from headrace.text.embeds import Embeds
from headrace.text.intake import Job, Logprobs
from headrace.text.marks import Attachment
from headrace.text.params import Priority, TopCount, convert

Reply: TypeAlias = dict[str, Any]
Rid: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]
Start: TypeAlias = Annotated[int, Meta(ge=-1)]

_PROMPT_FIELDS = ("text", "input_ids", "input_embeds")
UNSUPPORTED = (
    "data_parallel_rank",
    "routed_dp_rank",
)
UNSUPPORTED_IN_DIALECTS = (*UNSUPPORTED, "session_params", "return_routed_experts")


class GenerateBody(Bootstrap, frozen=True, kw_only=True):
    """A list where one value would do gives one value for each prompt."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    input_embeds: list[list[float | list[float]]] | None = None
    # Each a URL, base64 or a path, or a list of them; in a batch, a list with that for each prompt.
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None
    stream: bool | None = None
    rid: Rid | list[Rid] | None = None
    priority: Priority | list[Priority] | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: Start | list[Start] | None = None
    top_logprobs_num: TopCount | list[TopCount] | None = None
    token_ids_logprob: list[int | list[int] | None] | None = None
    return_text_in_logprobs: bool | None = None
    return_prompt_token_ids: bool | None = None
    return_hidden_states: bool | list[bool] | None = None
    return_routed_experts: bool | list[bool] | None = None
    custom_logit_processor: str | list[str | None] | None = None
    lora_path: str | list[str | None] | None = None  # an adapter's name
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None
    session_params: SessionParams | list[SessionParams | None] | None = None


KNOWN_FIELDS = frozenset(GenerateBody.__struct_fields__ + UNSUPPORTED)


def refuse_unsupported(body: dict[str, Any], fields: tuple[str, ...]) -> None:
    for field in fields:
        value = body.get(field)
        if any(value) if isinstance(value, list) else value:
            raise RequestError(f"{field} is not supported by this version", field=field)


class NativeCall:
    """One call: the jobs that it asks for, and the replies to it."""

    def __init__(self, client: Client, fields: dict[str, Any]) -> None:
        client.require_service()
        refuse_unsupported(fields, UNSUPPORTED)
        if fields.get("return_text_in_logprobs"):
            client.tokenizer.require("return_text_in_logprobs")
        self._client = client
        self._body = body = convert(fields, GenerateBody)
        self.streamed = bool(body.stream)
        named = [field for field in _PROMPT_FIELDS if getattr(body, field) is not None]
        if len(named) != 1:
            raise RequestError("give one of text, input_ids and input_embeds", field="text")
        field, given = named[0], getattr(body, named[0])
        if not given and given != "":
            raise RequestError(f"{field} is empty", field=field)
        if field == "input_embeds":
            if body.session_params:
                raise RequestError(f"a session cannot hold {field}", field="session_params")
            self._batched = any(isinstance(first, list) for first in given[0][:1])
            self._prompts: list[Any] = [*map(Embeds, given if self._batched else [given])]
        else:
            self._batched = isinstance(given, list) and not isinstance(given[0], int)
            self._prompts = given if self._batched else [given]
        self._field = field
        self._asks_by_prompt = not all(isinstance(t, int) for t in body.token_ids_logprob or ())
        self._replaced: set[SessionParams] = set()

    @property
    def prompt_count(self) -> int:
        return len(self._prompts)

    def jobs(self) -> list[Job]:
        if any(isinstance(prompt, int) for prompt in self._prompts):
            raise RequestError("input_ids mixes ids and lists of ids", field="input_ids")
        rids = self._body.rid
        if isinstance(rids, list) and len(set(rids)) < len(rids):
            raise RequestError("rid holds the same id twice", field="rid")
        return [self._job(n, prompt) for n, prompt in enumerate(self._prompts)]

    def _job(self, n: int, prompt: str | list[int] | Embeds) -> Job:
        params = self._nth("sampling_params", n) or {}
        logprobs = self._logprobs(n) if self._nth("return_logprob", n) else None
        if self._only_scores_full_window(prompt, params, logprobs):
            params = params | {"max_tokens": 0, "max_new_tokens": 0}
        turn = self._nth("session_params", n)
        attachments = [each for kind in KINDS for each in self._attachments(kind, n)]
        if turn and attachments:
            raise RequestError("a session cannot hold media", field=attachments[0].field)
        return Job(
            index=n,
            prompt=prompt,
            field=self._field,
            params=params,
            rid=self._nth("rid", n) or secrets.token_hex(16),
            logprobs=logprobs,
            hidden="all" if self._nth("return_hidden_states", n) else None,
            routes=bool(self._nth("return_routed_experts", n)),
            processor=self._nth("custom_logit_processor", n),
            adapter=self._nth("lora_path", n) or None,
            priority=self._nth("priority", n) or 0,
            namespace=(self._nth("cache_salt", n), self._nth("extra_key", n)),
            bootstrap=self._body if self._body.bootstrap_host else None,
            history=self._client.sessions.history(turn) if turn else None,
            attachments=attachments,
        )

    def _attachments(self, kind: Kind, n: int) -> list[Attachment]:
        field = f"{kind}_data"
        if not (given := getattr(self._body, field)):
            return []
        given = self._nth(field, n) if self._batched else given
        sources = given if isinstance(given, list) else [] if given is None else [given]
        return [
            Attachment(kind, s.get("url") if isinstance(s, dict) else s, field) for s in sources
        ]

    def _only_scores_full_window(
        self, prompt: object, params: dict[str, Any], logprobs: Logprobs | None
    ) -> bool:
        """Evaluation harnesses score a whole window and ask for one token that they never read.

        Not for completions, whose clients drop the last log-probability as that token's.
        """
        return (
            logprobs is not None
            and logprobs.prompt_start is not None
            and isinstance(prompt, list)
            and len(prompt) == self._client.intake.max_tokens
            and 1 in (params.get("max_new_tokens"), params.get("max_tokens"))
        )

    def _logprobs(self, n: int) -> Logprobs:
        start = self._nth("logprob_start_len", n)
        asked: Any = self._body.token_ids_logprob or []
        if self._asks_by_prompt:
            asked = self._nth("token_ids_logprob", n) or []
        if isinstance(asked, int):
            field = "token_ids_logprob"
            raise RequestError(f"{field} mixes ids and lists of ids", field=field)
        return Logprobs(
            prompt_start=None if start == -1 else start,
            top=self._nth("top_logprobs_num", n) or 0,
            token_ids=asked,
        )

    def _nth(self, field: str, n: int) -> Any:
        value = getattr(self._body, field)
        if not isinstance(value, list):
            return value
        if len(value) != len(self._prompts):
            message = f"{field} has {len(value)} entries for {len(self._prompts)} prompts"
            raise RequestError(message, field=field)
        return value[n]

    def whole(self, sequences: list[Sequence]) -> Reply | list[Reply]:
        replies = [self._reply(sequence, sequence.read()) for sequence in sequences]
        return replies if self._batched or len(replies) > 1 else replies[0]

    def chunk(self, sequence: Sequence) -> Reply:
        """A reply with only the new text, ids and log-probabilities, but with total counts."""
        reply = self._reply(sequence, sequence.read())
        if self._batched or len(sequence.generation.sequences) > 1:
            reply["index"] = sequence.index
        return reply

    def _reply(self, sequence: Sequence, delta: Delta) -> Reply:
        meta: dict[str, Any] = {
            "id": sequence.id,
            "finish_reason": None,
            "prompt_tokens": sequence.prompt_tokens,
            "completion_tokens": sequence.completion_tokens,
            "cached_tokens": sequence.cached_tokens,
            "reasoning_tokens": sequence.reasoning_tokens,
            "weight_version": sequence.weight_version,
            "num_retractions": 0,
        }
        if (logprobs := sequence.order.job.logprobs) is not None:
            prompt = sequence.prompt_positions() if delta.first else []
            meta |= self._logprob_lists("input", prompt, logprobs)
            meta |= self._logprob_lists("output", sequence.read_positions(delta), logprobs)
        if delta.reason is not None:
            meta |= self._closing(sequence, delta.reason)
            if self._body.session_params:
                self._record_turn(sequence)
        reply = {"text": delta.text, "output_ids": delta.tokens, "meta_info": meta}
        if not self._client.tokenizer.loaded:
            del reply["text"]
        if self._body.return_prompt_token_ids and delta.reason is not None:
            reply["prompt_token_ids"] = sequence.order.request.tokens.tolist()
        return reply

    def _record_turn(self, sequence: Sequence) -> None:
        order, sessions = sequence.order, self._client.sessions
        if (turn := self._nth("session_params", order.job.index)) is not None:
            # Not before now, so that a request which fails loses nothing.
            if turn.replace and turn not in self._replaced:
                self._replaced.add(turn)
                sessions.make_way(turn)
            sessions.record(turn, sequence.id, order.request.tokens, sequence.output.tokens)

    def _logprob_lists(self, side: str, positions: list[Position], asked: Logprobs) -> Reply:
        def entry(logprob: float | None, token: int) -> list[Any]:
            with_text = self._body.return_text_in_logprobs
            return [logprob, token, self._client.tokenizer.token_text(token) if with_text else None]

        def entries(pairs: list[tuple[float, int]] | None) -> list[Any] | None:
            return None if pairs is None else [entry(*pair) for pair in pairs]

        lists: Reply = {f"{side}_token_logprobs": [entry(p.logprob, p.token) for p in positions]}
        if asked.top:
            lists[f"{side}_top_logprobs"] = [entries(p.top) for p in positions]
        if asked.token_ids:
            lists[f"{side}_token_ids_logprobs"] = [entries(p.asked) for p in positions]
        return lists

    def _closing(self, sequence: Sequence, reason: str) -> Reply:
        finish, args, count = sequence.finish, self._client.args, sequence.completion_tokens
        assert finish is not None
        details: dict[str, Reply] = {
            "stop": {"matched": sequence.output.matched},
            "length": {"length": count},
            "abort": {"message": "Aborted"},
        }
        closing: Reply = {
            "finish_reason": {"type": reason} | details[reason],
            "num_retractions": finish.preemptions,
            "e2e_latency": time.monotonic() - sequence.generation.began_s,
            "cached_tokens_details": {
                "device": sequence.cached_tokens - sequence.host_tokens,
                "host": sequence.host_tokens,
            },
            "weight_versions": sequence.weight_versions(),
        }
        if self._client.dp_rank is not None:
            closing["dp_rank"] = self._client.dp_rank
        if sequence.order.job.hidden:
            closing["hidden_states"] = sequence.hidden_states()
        if sequence.order.job.routes:
            closing["routed_experts"] = _encoded_routes(sequence, finish.routes)
        if args.speculative_algorithm is not None:
            # The prompt's step gave the first token, and each later step one that was no draft.
            decoded, steps = max(sequence.engine_tokens - 1, 0), finish.decode_steps
            closing["spec_verify_ct"] = steps
            closing["spec_accept_length"] = decoded / max(steps, 1)
            closing["spec_accept_rate"] = max(decoded - steps, 0) / max(finish.drafted_tokens, 1)
        return closing


def _encoded_routes(sequence: Sequence, routes: Ints | None) -> str:
    """The last token has none, since it is never computed."""
    if routes is None:
        return ""
    kept = routes[: sequence.prompt_tokens + sequence.completion_tokens - 1]
    return base64.b64encode(kept.astype("<i4").tobytes()).decode()


def growing_lists(meta: Reply) -> list[str]:
    """The keys of `meta_info` that each chunk adds to."""
    return [key for key in meta if key.endswith("_logprobs")]


def widen(chunk: Reply, so_far: Reply) -> None:
    """Add the chunk's new parts to `so_far`, and give it copies that its reader may change."""
    meta = chunk["meta_info"]
    for fields, keys in (chunk, chunk.keys() & {"text", "output_ids"}), (meta, growing_lists(meta)):
        for key in keys:
            if key in so_far:
                so_far[key] += fields[key]
            else:
                so_far[key] = fields[key][:]
            fields[key] = so_far[key][:]
