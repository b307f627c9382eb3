"""`RuntimeEndpoint`: a running server, as programs use it."""

import json
import ssl
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.lang.choices import Entries, mean_logprob
from headrace.lang.errors import ProgramError
from headrace.lang.expressions import LOGPROB_FIELDS, Select
from headrace.lang.transcript import Template, Transcript

Meta: TypeAlias = dict[str, Any]

_LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1", "0.0.0.0")
_HEALED_TOKENS = 4  # how far back a choice may change the tokens of the text before it
_NO_OUTPUT = {"sampling_params": {"max_new_tokens": 0}}


class RuntimeEndpoint:
    """Roles need the model's tokenizer, and load it from where the server did.

    If that is out of this machine's reach, give `tokenizer_path`. `chat_template_name` is a Jinja
    file or the name of one of the tokenizer's templates. `verify` is a file of certificates.
    """

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        verify: str | None = None,
        chat_template_name: str | None = None,
        *,
        tokenizer_path: str | None = None,
        timeout_s: float = 1800.0,
    ) -> None:
        if urlsplit(base_url).scheme not in ("http", "https"):
            raise ValueError(f"{base_url!r} must begin with http:// or https://")
        self.base_url = base_url.rstrip("/")
        self._local = urlsplit(base_url).hostname in _LOCAL_HOSTS
        self._api_key = api_key
        self._timeout_s = timeout_s
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if self._local else None),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=verify)),
        )
        self._chosen = {"tokenizer_path": tokenizer_path, "chat_template": chat_template_name}
        self._template: Template | None = None
        self._loading = threading.Lock()
        self._connect()

    def _connect(self) -> None:
        self.model_info = self._call("/get_model_info")

    def get_model_name(self) -> str:
        return self.model_info["model_path"]

    def get_server_info(self) -> dict[str, Any]:
        return self._call("/get_server_info")

    def flush_cache(self) -> None:
        with self._open("/flush_cache", {}):
            pass

    def cache_prefix(self, prefix: str) -> None:
        self._prefill(Transcript(prefix))

    # `Branch` calls the next steps. They take internal types, so they are not public.

    def _load_template(self) -> Template:
        with self._loading:
            if self._template is None:
                try:
                    self._template = Template(self._template_args())
                except LaunchError as error:
                    raise ProgramError(
                        "roles need the model's tokenizer and template on this machine; give "
                        f"RuntimeEndpoint a tokenizer_path or a chat_template_name ({error})"
                    ) from None
            return self._template

    def _template_args(self) -> ServerArgs:
        info, chosen = self.get_server_info(), self._chosen
        if info.get("chat_template") and not (self._local or chosen["chat_template"]):
            # Another machine must not choose a file here to be read and sent to it.
            raise LaunchError(f"the server uses --chat-template {info['chat_template']!r}")
        return ServerArgs(
            chosen["tokenizer_path"] or info.get("tokenizer_path") or info["model_path"],
            revision=None if chosen["tokenizer_path"] else info.get("revision"),
            chat_template=chosen["chat_template"] or info.get("chat_template"),
            default_chat_template_kwargs=info.get("default_chat_template_kwargs"),
        )

    def _prefill(self, transcript: Transcript) -> list[int]:
        """Put the prompt in the server's cache, and return its tokens."""
        body = _prompts(transcript, [""]) | _NO_OUTPUT | {"return_prompt_token_ids": True}
        return self._call("/generate", body)[0]["prompt_token_ids"]

    def _generate(
        self, transcript: Transcript, settings: dict[str, Any], stream: bool
    ) -> Iterator[tuple[str, Meta]]:
        """Each new piece of text, with the `meta_info` so far."""
        params = {key: value for key, value in settings.items() if key not in LOGPROB_FIELDS}
        body = {key: value for key, value in settings.items() if key in LOGPROB_FIELDS}
        body |= _prompts(transcript, [""]) | {"sampling_params": params, "stream": stream}
        sent = 0
        meta: Meta = {}
        for chunk in self._events(body) if stream else self._call("/generate", body):
            text, before, meta = chunk["text"], meta, chunk["meta_info"]
            if len(chunk["output_ids"]) < meta["completion_tokens"]:  # it holds only what is new
                meta |= {
                    key: before[key] + meta[key] for key in before if key.endswith("_logprobs")
                }
            else:
                text = text[sent:]
            sent += len(text)
            yield text, meta
        if (meta.get("finish_reason") or {"type": "abort"})["type"] == "abort":
            raise ProgramError("the server ended the request before it was complete")

    def _select(self, transcript: Transcript, step: Select) -> tuple[str, Meta]:
        prefix = self._prefill(transcript)
        start = max(len(prefix) - _HEALED_TOKENS - 1, 0)
        scored = []
        for entries in self._score(_prompts(transcript, list(step.choices)), start):
            # A choice's tokens begin where they part from those of the text alone.
            kept = zip(entries, prefix[start:], strict=False)
            same = next((n for n, (e, t) in enumerate(kept) if e[1] != t), len(prefix) - start)
            scored.append([entry for entry in entries[same:] if entry[0] is not None])
        if not all(scored):
            raise ProgramError("select needs more text before it, to score its choices against")
        meta: Meta = {
            "normalized_prompt_logprobs": [mean_logprob(entries) for entries in scored],
            "input_token_logprobs": scored,
        }
        alone = []
        if step.method.needs_unconditional:
            ids = [[entry[1] for entry in entries] for entries in scored]
            alone = meta["unconditional_token_logprobs"] = self._score({"input_ids": ids}, 0)
        keys = step.method.rank(scored, alone)
        return step.choices[keys.index(max(keys))], meta

    def _score(self, prompts: dict[str, Any], start: int) -> list[Entries]:
        asked = {"return_logprob": True, "return_text_in_logprobs": True}
        replies = self._call(
            "/generate", prompts | asked | _NO_OUTPUT | {"logprob_start_len": start}
        )
        return [reply["meta_info"]["input_token_logprobs"] for reply in replies]

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        with self._open(route, body) as reply:
            return json.load(reply)

    def _events(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._open("/generate", body) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise ProgramError(f"the server failed: {event['error']['message']}")
                    yield event

    @contextmanager
    def _open(self, route: str, body: dict[str, Any] | None) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self.base_url + route, data, headers)
        if self._api_key:
            request.add_unredirected_header("authorization", f"Bearer {self._api_key}")
        try:
            with self._opener.open(request, timeout=self._timeout_s) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            with error, suppress(ValueError, LookupError, TypeError):
                reason = error.read().decode(errors="replace").strip()
                reason = json.loads(reason)["error"]["message"]
            raise ProgramError(f"the server refused (HTTP {error.code}): {reason}") from None
        except (OSError, HTTPException) as error:
            raise ProgramError(f"no answer from the server at {self.base_url}: {error}") from None


def _prompts(transcript: Transcript, endings: list[str]) -> dict[str, Any]:
    """The fields of a batch with one prompt for each ending."""
    prompt = transcript.prompt()
    texts = [prompt + ending for ending in endings]
    if transcript.images:  # a model that sees never adds a second start token
        return {"text": texts, "image_data": [transcript.images] * len(texts)}
    if transcript.template is None:
        return {"text": texts}
    # Given text, the server would add a start token to the one that the template wrote.
    encode = transcript.template.tokenizer.encode
    return {"input_ids": [encode(text, add_special_tokens=False) for text in texts]}
