"""The core that `Engine` and the server share: it submits jobs and hands out what comes back.

It lives on one event loop, and is used only from there.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from headrace.core.errors import LaunchError, RequestError
from headrace.core.messages import (
    Abort,
    Call,
    Command,
    Event,
    Failed,
    Finish,
    Load,
    Outputs,
    Ready,
    Reply,
    Shutdown,
    Submit,
)
from headrace.core.options import ServerArgs
from headrace.core.wire import Codec
from headrace.engine.api.adapter_names import AdapterNames
from headrace.engine.api.allowance import Allowance
from headrace.engine.api.attachments import Attachments
from headrace.engine.api.generation import Generation, Sequence
from headrace.engine.api.link import Link, SpareLink
from headrace.engine.api.peers import Peers
from headrace.engine.api.preparations import Preparation, Preparations
from headrace.engine.api.score_loans import ScoreLoans
from headrace.engine.api.sessions import Sessions
from headrace.engine.api.turns import Turns
from headrace.engine.api.weight_calls import WeightCalls
from headrace.engine.child import how_it_ended
from headrace.engine.reports.metrics import Meter, Reading, Witness
from headrace.engine.reports.profiling import ProfileOptions
from headrace.engine.reports.request_log import RequestLog
from headrace.engine.reports.status import StatusLine, model_name
from headrace.text.chat import ChatTemplate
from headrace.text.conversation import Conversations
from headrace.text.intake import Intake, Job, Order, check_default_params
from headrace.text.output import Output
from headrace.text.params import check_grammar_size, convert
from headrace.text.pooling import PoolingJob
from headrace.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

STUCK_AFTER_S = 20.0
_STARTING = "the engine is starting"
_PING_AFTER_S = 2.0
_LAST_WORDS_S = 0.1  # how long a dead engine's final messages may take to arrive
_FLUSH_RETRY_S = 0.05
_READERS_PER_TURN = 16
_INLINE_EFFORT = 2_000  # about half a millisecond; anything longer is checked on a thread


class FlushOptions(Struct, frozen=True):
    timeout: Annotated[float, Meta(ge=0, le=3600)] = 0.0


class Client:
    ready: Ready
    intake: Intake

    def __init__(
        self,
        args: ServerArgs,
        link: Link | SpareLink,
        peers: Peers | None = None,
        dp_rank: int | None = None,
    ) -> None:
        """Load the text side, while the engine process behind `link` loads the model."""
        self.args = args
        self.dp_rank = dp_rank  # which replica of `--dp` this is
        self.tokenizer = Tokenizer.load(args)
        check_default_params(args, self.tokenizer)
        self.template = ChatTemplate(self.tokenizer, args)
        self.attachments = Attachments(args, self.tokenizer.config)
        self.load = Load()
        self.refusal: str | None = _STARTING  # why new work gets 503
        self.peers = peers or Peers()
        self.meter = Meter(_witnesses(args, self.tokenizer))
        self.sessions = Sessions(args.api_processes)
        self.weights = WeightCalls(args, self.peers, self.call, self._relabel)
        self.adapters = AdapterNames(args, self.peers, self.call, self._adapters_in_use)
        self._loans = ScoreLoans(args, self._send, lambda: self.intake.new_key())
        self._link = link
        self._commands: Codec[Command] = Codec(Command)
        self._events: Codec[Event] = Codec(Event)
        self._preparations = Preparations()
        self._live: dict[int, Sequence] = {}
        self._live_rids: Counter[str] = Counter()
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        self._call_keys = itertools.count()
        self._heard_s = time.monotonic()
        self._status = StatusLine(args.decode_log_interval, self.reading)
        self._watchdog: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()  # warm, or never will be
        self.peers.offer("settled", self._settled.wait)
        self.peers.offer("abort", self.abort)
        self.peers.offer("flushed", self._loans.clear)
        self.peers.offer("reading", self.meter.read)

    async def start(self) -> None:
        """Wait until the engine is warm, or raise `LaunchError`."""
        self._loop = loop = asyncio.get_running_loop()
        self._turns = Turns(_READERS_PER_TURN)
        self.ended: asyncio.Future[str] = loop.create_future()  # why the engine is gone
        self._loaded: asyncio.Future[Ready] = loop.create_future()
        loop.add_reader(self._link.pipe.fileno(), self._receive)
        self.peers.listen()
        self._link.exit_code.add_done_callback(lambda code: self._note_exit(code.result()))
        outcomes: list[asyncio.Future[Any]] = [self._loaded, self.ended]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self.ended.done():
            raise LaunchError(self.ended.result())
        self.ready = self._loaded.result()
        self.load = self.ready.load
        self.adapters.learn(*self.ready.adapters)
        if self.attachments.family and self.attachments.kinds:
            self.adapters.keep_for_media(self.attachments.family)
        parts = self._with_own_seed(), self.tokenizer, self.template, self.ready
        self.intake = await self.attachments.intake(*parts)
        self._conversations = Conversations(self.args, self.tokenizer, self.template, self.intake)
        self._watchdog = loop.create_task(self._watch())
        try:
            if not self.args.skip_server_warmup:
                await self.probe()
        except RequestError as error:
            raise LaunchError(f"the first request failed: {error}") from None
        self._settled.set()
        await self.peers.ask_all("settled")  # they share a port, so they are ready together
        if self.ended.done():
            raise LaunchError(self.ended.result())
        self.refusal = None

    def stop(self, reason: str = "the engine was shut down") -> None:
        """Fail what is open and ask the engine to exit. The link's owner then closes it."""
        if self._watchdog is None:
            self._link.kill()  # still loading, and deaf to commands
        self._send(Shutdown())
        self._end(reason)
        self.meter.stop()
        self.attachments.close()

    @property
    def busy(self) -> bool:
        return bool(self._live or self._preparations)

    @property
    def current_args(self) -> ServerArgs:
        """Those of the launch, but for what updates have changed. The served name stays."""
        args, weights = self.args, self.weights
        if (weights.version, weights.model_path) == (args.weight_version, args.model_path):
            return args
        return dataclasses.replace(
            args,
            model_path=weights.model_path,
            weight_version=weights.version,
            served_model_name=model_name(args),
            tokenizer_path=args.tokenizer_path or args.model_path,
        )

    @property
    def healthy(self) -> bool:
        return self.refusal is None and time.monotonic() - self._heard_s < STUCK_AFTER_S

    def require_started(self) -> None:
        if self.refusal == _STARTING:
            raise RequestError(_STARTING, status=503)

    def require_service(self) -> None:
        if self.refusal is not None:
            raise RequestError(self.refusal, status=503)

    def preparing(self) -> contextlib.AbstractContextManager[Preparation]:
        """Take on a call. It may `generate` within this even once new work is refused."""
        self.require_service()
        return self._preparations.open()

    async def generate(
        self,
        jobs: list[Job],
        *,
        streamed: bool,
        allowance: Allowance | None = None,
        within: Preparation | None = None,
    ) -> Generation:
        """Check every job and submit them all, or raise and submit none."""
        if within is None:
            with self.preparing() as own:
                return await self.generate(jobs, streamed=streamed, allowance=allowance, within=own)
        arrived_s = time.monotonic()
        within.jobs = [*map(self.adapters.resolve, jobs)]
        jobs = await self.attachments.prepare(within.jobs)
        if sum(job.effort for job in jobs) <= _INLINE_EFFORT:
            orders = self._accept(jobs, allowance)
        else:
            orders = await asyncio.to_thread(self._accept, jobs, allowance)
        generation = self._submit(orders, streamed)
        self.meter.open(generation.sequences, arrived_s)
        if within.aborted:
            self._abort(filter(within.was_aborted, generation.sequences))
        return generation

    async def probe(self) -> None:
        """Generate one token, or pool one."""
        params = {"max_new_tokens": 1, "min_new_tokens": 0, "n": 1, "sampling_seed": 0}
        kind = PoolingJob if self.ready.pooling else Job
        job = kind(prompt=[0], field="input_ids", params=params, rid=uuid.uuid4().hex)
        with self._submit(self.intake.accept(job), streamed=False) as generation:
            await generation.finished()

    def abort(self, rid: str | None) -> None:
        """End this process's requests with this id, or all of them."""
        self._preparations.abort(rid)
        self._abort(s for s in self._live.values() if rid is None or rid in s.names)

    async def reading(self) -> Reading:
        """The metrics of all API processes together."""
        parts = await self.peers.ask_all("reading")
        if len(parts) < self.peers.count:  # smaller sums would look like a restart
            raise RequestError("an API process has ended", status=503)
        return Reading.sum_of(parts)

    async def flush_cache(self, fields: dict[str, Any]) -> bool:
        """False if requests still run after the timeout."""
        deadline_s = time.monotonic() + convert(fields, FlushOptions).timeout
        while not await self.call("flush_cache"):
            if time.monotonic() >= deadline_s:
                return False
            await asyncio.sleep(_FLUSH_RETRY_S)
        await self.peers.ask_all("flushed")
        return True

    async def start_profile(self, /, **options: Any) -> None:
        """Record the engine process with torch's profiler. See `ProfileOptions`."""
        await self.call("start_profile", **structs.asdict(convert(options, ProfileOptions)))

    async def stop_profile(self) -> str:
        """Returns the path of the trace."""
        return await self.call("stop_profile")

    async def call(self, name: str, **arguments: Any) -> Any:
        """Run one of the engine's controls between two steps."""
        self._require_engine()
        key = next(self._call_keys)
        self._calls[key] = answer = self._loop.create_future()
        try:
            self._send(Call(key, name, arguments))
            reply = await answer
        finally:
            del self._calls[key]
        if reply.error is not None:
            raise RequestError(reply.error, status=503 if self.ended.done() else 400)
        return reply.value

    def _with_own_seed(self) -> ServerArgs:
        """Otherwise every API process would hand out the same seeds."""
        if self.args.random_seed is None or self.peers.index == 0:
            return self.args
        seed = (self.args.random_seed + (self.peers.index << 48)) % 2**63
        return dataclasses.replace(self.args, random_seed=seed)

    def _accept(self, jobs: list[Job], allowance: Allowance | None) -> list[Order]:
        orders: list[Order] = []
        grammar_chars = 0
        for n, job in enumerate(jobs):
            own = self._conversations.accept(job)
            if grammar := own[0].request.grammar:
                grammar_chars += len(grammar.source) * len(own)
                check_grammar_size(len(grammar.source), grammar_chars, own[0].grammar_field)
            if job.bootstrap is not None:
                paired = job.bootstrap.paired(
                    [each.request for each in own], n, len(jobs), self.args
                )
                own = [structs.replace(o, request=r) for o, r in zip(own, paired, strict=True)]
            orders += own
            if allowance is not None:
                allowance.spend(own)
        return orders

    def _submit(self, orders: list[Order], streamed: bool) -> Generation:
        self._require_engine()
        outputs = [(order, Output.under(self.tokenizer, order.rules)) for order in orders]
        generation = Generation(outputs, streamed, self._abort, self._turns)
        names = [name for sequence in generation.sequences for name in sequence.names]
        if taken := next((name for name in names if name in self._live_rids), None):
            raise RequestError(f"rid {taken!r} is already running", field="rid")
        # Nothing may fail from here on, or the engine would answer a request that nobody knows.
        requests = [structs.replace(order.request, streamed=streamed) for order in orders]
        self._send(Submit([self._loans.reduce(request) for request in requests]))
        self._live_rids.update(names)
        for sequence in generation.sequences:
            sequence.weight_version = self.weights.version
            self._live[sequence.order.request.key] = sequence
        return generation

    def _adapters_in_use(self) -> Iterable[str | None]:
        yield from self._preparations.adapters()
        yield from (sequence.order.request.adapter for sequence in self._live.values())

    def _relabel(self, version: str) -> None:
        self._receive()  # the old weights' last tokens may not have been read
        for sequence in self._live.values():
            sequence.relabel(version)

    def _abort(self, sequences: Iterable[Sequence]) -> None:
        if keys := [s.order.request.key for s in sequences if s.finish is None]:
            self._send(Abort(keys))

    def _require_engine(self) -> None:
        if self.ended.done():
            raise RequestError(self.ended.result(), status=503)

    def _send(self, command: Command) -> None:
        if not self.ended.done():
            self._link.pipe.send(self._commands.encode(command))

    def _receive(self) -> None:
        pipe = self._link.pipe
        for message in pipe.receive():
            self._heard_s = time.monotonic()
            try:
                self._handle(self._events.decode(message))
            except Exception as error:  # a lost message would leave its requests waiting for ever
                log.exception("Cannot follow the engine")
                self._link.kill()
                self._end(f"the engine sent a message that makes no sense: {error!r}")
            if self.ended.done():
                return
        if pipe.ended:  # the exit code will say why
            self._loop.remove_reader(pipe.fileno())

    def _handle(self, event: Event) -> None:
        match event:
            case Outputs():
                for outputs in self._loans.splice(event):
                    self._deliver(outputs)
            case Reply(key=key):
                if key in self._calls and not self._calls[key].done():
                    self._calls[key].set_result(event)
            case Ready():
                self._loaded.set_result(event)
            case Failed(message=message):
                self._end(message)

    def _deliver(self, outputs: Outputs) -> None:
        live = self._live
        for start in outputs.starts:
            sequence = live[start.key]
            sequence.cached_tokens, sequence.host_tokens = start.cached_tokens, start.host_tokens
            if sequence.generation.streamed:
                sequence.generation.wake()
        for key, scores in outputs.prompt_scores.items():
            live[key].prompt_scores.append(scores)
        for key, scores in outputs.scores.items():
            live[key].scores.append(scores)
        keys, tokens, at, stopped = outputs.keys.tolist(), outputs.tokens.tolist(), 0, []
        self.meter.count(outputs, keys, self._heard_s)
        for key, count in zip(keys, outputs.counts.tolist(), strict=True):
            sequence = live[key]
            try:
                if sequence.extend(tokens[at : at + count]):
                    stopped.append(sequence)
            except Exception as error:
                sequence.generation.fail(_as_request_error(error))
            at += count
        for finish in outputs.finishes:
            self._finish(finish)
        if stopped:
            self._abort(stopped)
        self.load = outputs.load
        if self.peers.index == 0:
            self._status.count(outputs.load)

    def _finish(self, finish: Finish) -> None:
        sequence = self._live.pop(finish.key)
        for name in sequence.names:
            self._live_rids[name] -= 1
            if not self._live_rids[name]:
                del self._live_rids[name]
        sequence.generation.end(sequence, finish)
        self.meter.close(finish)

    async def _watch(self) -> None:
        """Ask a silent engine for a sign of life. From outside, even a frozen one is noticed."""
        timeout_s = self.args.watchdog_timeout
        pause_s = min(_PING_AFTER_S, timeout_s)
        while True:
            await asyncio.sleep(pause_s)
            if time.monotonic() - self._heard_s < pause_s:
                continue
            try:
                await asyncio.wait_for(self.call("load"), timeout_s)
            except TimeoutError:
                self._receive()  # it may be this process that was held up
            if time.monotonic() - self._heard_s >= timeout_s:
                self._link.kill()
                self._end(f"the engine hung for {timeout_s:g} s (--watchdog-timeout)")

    def _note_exit(self, code: int) -> None:
        """Called on the link's thread, perhaps after the loop has closed."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(
                self._loop.call_later, _LAST_WORDS_S, self._exited, code
            )

    def _exited(self, code: int) -> None:
        if not self.ended.done():
            self._receive()
        self._end(f"the engine process {how_it_ended(code)}")

    def _end(self, reason: str) -> None:
        if self.ended.done():
            return
        self.ended.set_result(reason)
        self.refusal = reason
        self._settled.set()
        self._loop.remove_reader(self._link.pipe.fileno())
        if self._watchdog is not None:
            self._watchdog.cancel()
        for key in list(self._live):
            self._finish(Finish(key=key, reason="error", message=reason, status=503))
        for key, answer in self._calls.items():
            if not answer.done():
                answer.set_result(Reply(key, error=reason))


def _witnesses(args: ServerArgs, tokenizer: Tokenizer) -> list[Witness]:
    witnesses: list[Witness] = []
    if args.log_requests:
        witnesses.append(RequestLog(args.log_requests_level, tokenizer))
    if args.enable_trace:
        try:
            from headrace.engine.reports.traces import Traces
        except ImportError:
            raise LaunchError("--enable-trace needs the extra headrace[trace]") from None
        witnesses.append(Traces(args.otlp_traces_endpoint, model_name(args)))
    return witnesses


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("A request's output failed", exc_info=error)
    return RequestError("the output could not be decoded", status=500)
