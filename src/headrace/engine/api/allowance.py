"""What one call over HTTP may ask for in all. A small body can multiply into a great deal."""

from headrace.core.errors import RequestError
from headrace.core.request import Request
from headrace.text.intake import Order

MAX_SEQUENCES = 16_384
MAX_SUBMITTED_BYTES = 2**29
MAX_PROMPT_LOGPROBS = 2**24  # each takes about 200 bytes while the reply is written


class Allowance:
    """Counts a call's prompts as they are checked, so that it is refused before the rest are."""

    def __init__(self) -> None:
        self._sequences = self._bytes = self._logprobs = 0

    def spend(self, choices: list[Order]) -> None:
        """Take the orders of one prompt."""
        count, first = len(choices), choices[0]
        self._sequences += count
        self._bytes += count * _submitted_bytes(first.request)
        self._logprobs += count * _prompt_logprobs(first)
        if self._sequences > MAX_SEQUENCES:
            raise RequestError(f"prompts times n may be at most {MAX_SEQUENCES}", field="n")
        if self._bytes > MAX_SUBMITTED_BYTES:
            raise RequestError(
                f"prompts and settings, times n, may take {MAX_SUBMITTED_BYTES >> 20} "
                "MiB in one call: send fewer prompts, or lower n",
                field="n",
            )
        if self._logprobs > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"one call may ask for {MAX_PROMPT_LOGPROBS} log-probabilities of its "
                f"{first.job.field}: score fewer positions, or fewer tokens at each",
                field=first.job.field,
            )


def _submitted_bytes(request: Request) -> int:
    """About what the engine is sent for each choice, but for a grammar, which has its own limit."""
    size = request.tokens.nbytes + sum(span.embeddings.nbytes for span in request.spans)
    size += 16 * len(request.sampling.logit_bias)
    if request.positions is not None:
        size += request.positions.nbytes
    if request.processor is not None:
        size += len(request.processor.params)
    return size


def _prompt_logprobs(order: Order) -> int:
    asked = order.job.logprobs
    if asked is None or asked.prompt_start is None:
        return 0
    positions = len(order.request.tokens) - asked.prompt_start
    return positions * (1 + asked.top + len(asked.token_ids))
