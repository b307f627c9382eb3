"""What the soak sends: clients of every kind, and an operator who changes the server under them."""

import asyncio
import contextlib
import json
import re
from collections import Counter

import aiohttp
import torch
from safetensors.torch import save

ADAPTERS = ("kept", "first", "second", "third")  # all but the first come and go
CHANGED = "model.norm.weight"
WORDS = ("the", "mill", "wheel", "turns", "café", "你好", "🙂", "12", "{", '"', "\\", "\n")
BAD = (
    ("/generate", b'{"text": "cut off'),
    ("/generate", b'{"text": "\xff\xfe"}'),
    ("/generate", b"[" * 10_000),
    ("/generate", {}),
    ("/generate", {"input_ids": [-1, 2**40]}),
    ("/generate", {"text": "a", "lora_path": "absent"}),
    ("/generate", {"text": "a", "sampling_params": {"top_p": 7}}),
    ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 10**9}}),
    ("/generate", {"text": "a", "sampling_params": {"regex": "(["}, "stream": True}),
    ("/generate", {"text": ["a", "b"], "sampling_params": [{}, {"ebnf": "root ::= absent"}]}),
    ("/generate", {"text": "a", "sampling_params": {"json_schema": '{"type": "nothing"}'}}),
    ("/v1/chat/completions", {"messages": []}),
    ("/v1/completions", {"prompt": "a", "n": 0}),
    ("/v1/messages", {"messages": "a"}),
    ("/load_lora_adapter", {"lora_name": "absent", "lora_path": "/absent"}),
    ("/update_weights_from_disk", {"model_path": "/absent"}),
    ("/absent", {}),
)


class Fault(Exception):
    """The server did something that it must not."""


def require(condition, fault):
    if not condition:
        raise Fault(fault)


class Caller:
    def __init__(self, http, random):
        self.http, self.random, self.counts = http, random, Counter()

    async def post(self, path, body, statuses=(200,)):
        """The reply's JSON or text, or a stream's events. None for a refusal that may happen."""
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        kind = "octet-stream" if "from_tensor" in path else "json"
        headers = {"content-type": f"application/{kind}"}
        async with self.http.post(path, data=body, headers=headers) as reply:
            text = await reply.text()
        what = f"{path} with {body[:400]} answered {reply.status}: {text[-400:]}"
        require(reply.status in statuses, what)
        if reply.status != 200:
            return None
        if reply.content_type != "text/event-stream":
            return json.loads(text) if reply.content_type == "application/json" else text
        events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
        require(events and not any(event.get("error") for event in events), what)
        return events

    async def repeat(self, shares, stop, rest_s=0.0):
        while not stop.is_set():
            [act] = self.random.choices(list(shares), shares.values())
            await act()
            self.counts[act.__name__] += 1
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), rest_s * self.random.random())


class Clients(Caller):
    async def run(self, stop):
        shares = {self.native: 6, self.chat: 4, self.batch: 1, self.grammar: 3, self.adapted: 4}
        shares |= {self.session: 1, self.disconnect: 3, self.abort: 1, self.bad: 3}
        await self.repeat(shares, stop)

    def text(self):
        """One of a few prefixes, so that the cache is hit, split and evicted."""
        prefix = f"Story {self.random.randrange(12)} of the mill. " * self.random.randrange(16)
        return prefix + " ".join(self.random.choices(WORDS, k=self.random.randint(2, 40)))

    def body(self, **params):
        choose = self.random.choice
        usual = choose([{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.9}, {"min_p": 0.05}])
        usual |= choose([{}, {"frequency_penalty": 0.5}, {"logit_bias": {"9": 3}}, {"stop": "e "}])
        usual |= {"max_new_tokens": choose([1, 8, 24, 96])}
        return {
            "text": self.text(),
            "sampling_params": usual | params,
            "stream": choose([False, True]),
        }

    async def native(self):
        scored = {"return_logprob": True, "top_logprobs_num": 3, "logprob_start_len": 0}
        await self.post("/generate", self.body() | self.random.choice([{}, {}, scored]))

    async def chat(self):
        messages = [{"role": "user", "content": self.text()}]
        path, body = self.random.choice(
            [
                ("/v1/chat/completions", {"messages": messages, "max_tokens": 24}),
                ("/v1/completions", {"prompt": self.text(), "logprobs": 2, "echo": True}),
                ("/v1/messages", {"messages": messages, "max_tokens": 24}),
                ("/v1/responses", {"input": messages, "max_output_tokens": 24}),
            ]
        )
        body |= {"model": "soak", "stream": self.random.random() < 0.5}
        reply = await self.post(path, body)
        if path == "/v1/responses":  # the store would take hours to fill, and look like a leak
            name = (reply[0]["response"] if body["stream"] else reply)["id"]
            async with self.http.delete(f"{path}/{name}") as deleted:
                require(deleted.status == 200, f"deleting {name} answered {deleted.status}")

    async def batch(self):
        await self.post("/generate", self.body(n=3) | {"text": [self.text(), self.text()]})

    async def grammar(self):
        """Half are new, so that compiling and forgetting never stop."""
        key = f"k{self.random.randrange(self.random.choice([4, 10**6]))}"
        schema = {"properties": {key: {"type": "boolean"}}, "required": [key], "type": "object"}
        schema["additionalProperties"] = False
        params, pattern = self.random.choice(
            [
                ({"json_schema": json.dumps(schema)}, rf'{{"{key}": ?(true|false)}}'),
                ({"regex": f"{key}=[0-9]{{3}}"}, f"{key}=[0-9]{{3}}"),
                ({"ebnf": f'root ::= "{key}" ("yes" | "no")'}, f"{key}(yes|no)"),
            ]
        )
        reply = await self.post("/generate", self.body(**params, stop=None) | {"stream": False})
        if reply["meta_info"]["finish_reason"]["type"] == "stop":
            require(re.fullmatch(pattern, reply["text"]), f"{reply['text']!r} breaks {params}")

    async def adapted(self):
        """An adapter that is not loaded just now is refused."""
        name = self.random.choice(ADAPTERS)
        statuses = (200,) if name == "kept" else (200, 400)
        await self.post("/generate", self.body() | {"lora_path": name}, statuses)

    async def session(self):
        name = await self.post("/open_session", {})
        turn, adapter = {"id": name}, self.random.choice([None, "kept"])
        for text in (self.text(), " And then?"):
            own = {"text": text, "stream": False, "session_params": turn, "lora_path": adapter}
            reply = await self.post("/generate", self.body(max_new_tokens=8) | own)
            turn["rid"] = reply["meta_info"]["id"]
        await self.post("/close_session", {"session_id": name})

    async def disconnect(self):
        """At any stage: while sending, compiling, waiting, reading the prompt or decoding."""
        fresh = {"regex": f"[a-z]{{300}}{self.random.randrange(10**6)}"}
        body = self.body(max_new_tokens=300, ignore_eos=True, **self.random.choice([{}, fresh]))
        body |= self.random.choice([{}, {"lora_path": "kept"}])
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.post("/generate", body), 10 ** self.random.uniform(-3, 0))

    async def abort(self):
        name = f"{self.random.getrandbits(64):x}"
        body = self.body(max_new_tokens=200, ignore_eos=True) | {"rid": name}

        async def later():
            await asyncio.sleep(10 ** self.random.uniform(-3, 0))
            await self.post("/abort_request", {"rid": name})

        await asyncio.gather(self.post("/generate", body), later())

    async def bad(self):
        """A pause may abort a request before its grammar has been refused."""
        path, body = self.random.choice(BAD)
        reply = await self.post(path, body, statuses=(200, *range(400, 500)))
        require(reply is None or "'type': 'abort'" in repr(reply), f"{body} got {reply}")


class Operator(Caller):
    """Leaves the weights as it found them at the end of each run."""

    async def start(self, model, adapters):
        self.model, self.adapters, self.loaded = model, adapters, set()
        rows = await self.post("/get_weights_by_name", {"name": CHANGED, "truncate_size": 2**20})
        self.original = torch.tensor(rows)

    async def run(self, stop):
        shares = {self.swap_adapter: 6, self.update_tensor: 2, self.update_paused: 2}
        await self.repeat(shares | {self.update_from_disk: 1, self.scrape: 2}, stop, rest_s=2.0)
        await self.post("/update_weights_from_tensor", save({CHANGED: self.original}))

    async def swap_adapter(self):
        """A name comes back with any of the adapters' weights."""
        name = self.random.choice(ADAPTERS[1:])
        if name in self.loaded:
            await self.post("/unload_lora_adapter", {"lora_name": name})
        else:
            path = str(self.adapters / self.random.choice(ADAPTERS))
            await self.post("/load_lora_adapter", {"lora_name": name, "lora_path": path})
        self.loaded ^= {name}

    async def update_tensor(self):
        changed = self.original * self.random.uniform(0.5, 1.5)
        await self.post("/update_weights_from_tensor", save({CHANGED: changed}))

    async def update_paused(self):
        mode = self.random.choice(["abort", "retract", "in_place"])
        await self.post("/pause_generation", {"mode": mode})
        await self.update_tensor()
        await self.post("/continue_generation", {})

    async def update_from_disk(self):
        await self.post("/update_weights_from_disk", {"model_path": self.model})

    async def scrape(self):
        for path in ("/metrics", "/health", "/v1/models"):
            async with self.http.get(path) as reply:
                require(reply.status == 200, f"{path} answered {reply.status}")
                await reply.read()


def connect(url):
    """A request that takes five minutes is taken to hang."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(300))
