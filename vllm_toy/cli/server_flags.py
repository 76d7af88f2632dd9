"""With `--url`, reads those of vLLM's flags that say how the server was started."""

import argparse
import json
from collections.abc import Sequence
from typing import NoReturn

from vllm_toy.errors import InputError
from vllm_toy.verification.remote import DTYPES, ServerFlags


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def json_object(text: str) -> dict[str, object]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError(text)
    return value


def server_flags(flags: Sequence[str]) -> ServerFlags:
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    known = [
        parser.add_argument("--served-model-name"),
        parser.add_argument("--dtype", choices=("auto", *DTYPES)),
        parser.add_argument("--kv-cache-dtype"),
        parser.add_argument("--quantization", "-q"),
        parser.add_argument("--revision"),
        parser.add_argument("--hf-overrides", type=json_object),
        parser.add_argument("--trust-remote-code", action="store_true"),
        parser.add_argument("--max-model-len", type=positive),
        parser.add_argument("--max-num-batched-tokens", type=positive),
        parser.add_argument("--block-size", type=positive),
        parser.add_argument("--masked-token-ids", type=int, nargs="+"),
    ]
    args, others = parser.parse_known_args(flags)
    if others:
        names = ", ".join(action.option_strings[0] for action in known)
        raise InputError(
            f"{others[0]} has no effect on a running server. With --url, these say how it was "
            f"started: {names}"
        )
    return ServerFlags(**vars(args))
