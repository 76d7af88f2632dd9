"""Finds a request's checks by the id that its client saw.

The engine appends "-" and eight hex digits to the id that it is given. With `n` above 1, it also
puts "<index>_" before each sample's. What it is given depends on the entry point:

    offline              7
    completions          cmpl-<base>-<prompt>
    chat                 chatcmpl-<base>, or chatcmpl-<base>_<prompt> in a batch
    responses            resp_<hex>, and resp_<hex>_<turn> after a tool's turn
    beam search          <one of those>-<hex>-beam-<index>

The base is random hex digits, or the X-Request-Id that the client chose.
"""

import re

from vllm_toy.errors import InputError

# These add an index to every prompt, even if there is only one.
_INDEXED = ("cmpl-", "embd-", "classify-", "pooling-", "score-")
_PREFIXES = (*_INDEXED, "chatcmpl-", "generate-tokens-")
_ENGINE_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
_BEAM = re.compile(r"-[0-9a-f]{16,32}-beam-\d+\Z")
_SAMPLE = re.compile(rf"\A\d+_(?=\d+\Z|resp_|{'|'.join(_PREFIXES)})")
_PROMPT = re.compile(r"-\d+\Z")
# After a base that the client chose, such an index could be the end of another request's id.
_AFTER_RANDOM_BASE = re.compile(r"((?:chatcmpl-|resp_)[0-9a-f]{16,32})_\d+")
_MAX_SIMILAR = 3


def client_id(engine_id: str) -> str:
    """The `id` of the response, given the engine's id."""
    name = _ENGINE_SUFFIX.sub("", engine_id)
    name = _SAMPLE.sub("", _BEAM.sub("", name))
    if name.startswith(_INDEXED):
        return _PROMPT.sub("", name)
    indexed = _AFTER_RANDOM_BASE.fullmatch(name)
    return indexed[1] if indexed else name


def prompt_id(engine_id: str) -> str:
    """An id that all samples of one prompt share."""
    suffix = _ENGINE_SUFFIX.search(engine_id)
    cut = suffix.start() if suffix else len(engine_id)
    return _SAMPLE.sub("", engine_id[:cut]) + engine_id[cut:]


class RequestFilter:
    """Holds the engine's ids of one request, and remembers those that it was asked about."""

    def __init__(self, wanted: str) -> None:
        """Match `wanted`: a response's id, an X-Request-Id, or the engine's own id."""
        if not wanted:
            raise InputError("the id of a request cannot be empty")
        self.wanted = wanted
        self.found: set[str] = set()
        self.similar: set[str] = set()  # A few that hold `wanted`, and belong to other requests.
        self._client_ids = {wanted, *(prefix + wanted for prefix in _PREFIXES)}

    def __contains__(self, engine_id: object) -> bool:
        if not isinstance(engine_id, str) or self.wanted not in engine_id:
            return False
        if engine_id == self.wanted or client_id(engine_id) in self._client_ids:
            self.found.add(engine_id)
            return True
        if len(self.similar) < _MAX_SIMILAR:
            self.similar.add(engine_id)
        return False

    def require_one_request(self) -> None:
        names = sorted({client_id(engine_id) for engine_id in self.found})
        if len(names) > 1:
            raise InputError(
                f"{self.wanted} could be any of these requests: {', '.join(names)}. Name one, or "
                f"give the engine's own id, such as {min(self.found)}"
            )
