"""The settings of an engine that a restart can turn off, and the flags that do it."""

import enum
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Flags = tuple[str, ...]

_FLAG = re.compile(r"--?[A-Za-z]")  # And not a negative number.
_COMPILATION = ("--compilation-config", "-cc")
_SPECULATION = ("--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens")
# vLLM also takes the start of a flag's name.
_TOKEN = ("--hf-token", "--hf-toke", "--hf-tok", "--hf-to", "--hf-t")


class Switch(enum.StrEnum):
    """A setting that a restart can turn off, in the order in which they are tried."""

    ASYNC_SCHEDULING = "async scheduling"
    SPECULATION = "speculation"
    GRAPHS = "graphs"
    COMPILATION = "compilation"
    HPU_GRAPHS = "graphs and compilation"  # vllm-gaudi has one flag for both.
    PREFIX_CACHING = "prefix caching"
    CHUNKED_PREFILL = "chunked prefill"


BYPASS_HOOKS = (Switch.SPECULATION, Switch.GRAPHS, Switch.COMPILATION, Switch.HPU_GRAPHS)


def switches_on(config: Any, device_type: str) -> tuple[Switch, ...]:
    """The settings that are on in a running engine's `VllmConfig`."""
    compilation = config.compilation_config
    is_hpu = device_type == "hpu"
    has_graphs = (
        compilation.cudagraph_mode is not None and compilation.cudagraph_mode.name != "NONE"
    )
    states = {
        Switch.ASYNC_SCHEDULING: config.scheduler_config.async_scheduling,
        Switch.SPECULATION: config.speculative_config is not None,
        Switch.GRAPHS: has_graphs and not is_hpu,
        Switch.COMPILATION: bool(compilation.mode) and not is_hpu,
        Switch.HPU_GRAPHS: is_hpu and not config.model_config.enforce_eager,
        Switch.PREFIX_CACHING: config.cache_config.enable_prefix_caching,
        Switch.CHUNKED_PREFILL: config.scheduler_config.enable_chunked_prefill,
    }
    return tuple(switch for switch, is_on in states.items() if is_on)


def turned_off(flags: Flags, switch: Switch) -> Flags:
    match switch:
        case Switch.ASYNC_SCHEDULING:
            return _negated(flags, "async-scheduling")
        case Switch.SPECULATION:
            return _without(flags, *_SPECULATION)
        case Switch.GRAPHS:
            return _with_compilation(flags, "cudagraph_mode", "NONE")
        case Switch.COMPILATION:
            return _with_compilation(flags, "mode", 0)
        case Switch.HPU_GRAPHS:
            return _enforcing_eager(flags)
        case Switch.PREFIX_CACHING:
            return _negated(flags, "enable-prefix-caching")
        case Switch.CHUNKED_PREFILL:
            sizes = ("--max-num-batched-tokens", "--long-prefill-token-threshold")
            return _negated(_without(flags, *sizes), "enable-chunked-prefill")


def eager_flags(flags: Flags) -> Flags:
    """The flags of the nearest engine in which every part can be seen."""
    return _enforcing_eager(_without(flags, *_SPECULATION))


def command_line(model: str, flags: Flags, extras: Sequence[str]) -> str:
    """The command that repeats a run, without secrets."""
    return shlex.join(["vllm-toy", "verify", model, *without_secrets(flags), *extras])


def without_secrets(flags: Flags) -> Flags:
    return _without(flags, *_TOKEN)


def difference(before: Flags, after: Flags) -> str:
    """Say what to type to get from one list of flags to the other."""
    old = list(_options(before))
    new = list(_options(after))
    added = [word for option in new if option not in old for word in option.words]
    kept = {option.name for option in new}
    removed = dict.fromkeys(option.name for option in old if option.name not in kept)
    steps = [shlex.join(added)] if added else []
    if removed:
        steps.append(f"without {' '.join(removed)}")
    return ", ".join(steps)


class _Option(NamedTuple):
    words: tuple[str, ...]  # A flag and its values.

    @property
    def key(self) -> str:
        return self.words[0].partition("=")[0]

    @property
    def name(self) -> str:
        """The flag's plain name. vLLM also reads `--a_b` and `--a-b.field` as `--a-b`."""
        return self.key.partition(".")[0].replace("_", "-")

    @property
    def value(self) -> str:
        return self.words[0].partition("=")[2] or "".join(self.words[1:])


def _options(flags: Flags) -> Iterator[_Option]:
    starts = [i for i, word in enumerate(flags) if i == 0 or _FLAG.match(word)]
    for start, stop in zip(starts, [*starts[1:], len(flags)], strict=False):
        yield _Option(flags[start:stop])


def _without(flags: Flags, *names: str) -> Flags:
    return tuple(word for each in _options(flags) if each.name not in names for word in each.words)


def _negated(flags: Flags, name: str) -> Flags:
    return (*_without(flags, f"--{name}", f"--no-{name}"), f"--no-{name}")


def _enforcing_eager(flags: Flags) -> Flags:
    return (*_without(flags, "--enforce-eager", "--no-enforce-eager"), "--enforce-eager")


def _with_compilation(flags: Flags, field: str, value: str | int) -> Flags:
    """Set a field of the compilation config in the user's spelling, since vLLM keeps only one."""
    given = [option for option in _options(flags) if option.name in _COMPILATION]
    dotted = [option for option in given if "." in option.key]
    if dotted or not given:
        name = dotted[-1].name if dotted else "-cc"
        others = [option for option in _options(flags) if option.key != f"{name}.{field}"]
        return (*(word for option in others for word in option.words), f"{name}.{field}={value}")
    fields = {**json.loads(given[-1].value), field: value}
    return (*_without(flags, *_COMPILATION), given[-1].name, json.dumps(fields))
