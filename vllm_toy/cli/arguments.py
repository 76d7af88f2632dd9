"""The commands and their flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from vllm_toy import __version__
from vllm_toy.errors import InputError
from vllm_toy.results.report import DEFAULT_DEMANDS
from vllm_toy.trace.schema import installed_versions
from vllm_toy.verification.exchange import DEFAULT_TIMEOUT
from vllm_toy.verification.switches import without_secrets

BAD_INPUT = 2
_MAX_SECONDS = 1_000_000
_EXIT_CODES = (
    "Exit codes: 0 no bug, 1 a bug, 2 no verdict (bad usage or input, or an error), "
    "3 too little was checked to say."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def lengths(text: str) -> list[int]:
    return [int(part) for part in text.replace(",", " ").split()]


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.replace(",", " ").split()]


def share(text: str) -> float:
    value = float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a share from 0 to 1")
    return value


def tokens(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a number of tokens, such as 32768")
    return int(text)


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value < _MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and {_MAX_SECONDS:,} seconds")
    return value


def add_coverage_arguments(command: argparse.ArgumentParser) -> None:
    """Add a flag for each field of `Demands`."""
    group = command.add_argument_group("what a pass needs", "With less, the exit code is 3.")
    group.add_argument(
        "--min-coverage",
        type=share,
        default=DEFAULT_DEMANDS.min_coverage,
        metavar="SHARE",
        help="checks in this share of the layers that ran (default: %(default)s)",
    )
    group.add_argument(
        "--max-errors",
        type=share,
        default=DEFAULT_DEMANDS.max_errors,
        metavar="SHARE",
        help="errors in under this share of the planned checks (default: %(default)s)",
    )
    group.add_argument(
        "--allow-incomplete",
        action="store_true",
        help="accept a trace that lacks a part which may hold a failure, such as a rank",
    )


def offset(text: str) -> int | str:
    return text if text == "end" else int(text)


def window(text: str) -> int | list[int]:
    sides = lengths(text.strip("()[] "))
    return sides[0] if len(sides) == 1 else sides


def _add_check_arguments(check: argparse.ArgumentParser) -> None:
    check.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="a .safetensors, .npz or .pt file with query, key, value and output; or a saved case",
    )
    part = check.add_argument_group("for a part's case, which verify --save wrote")
    part.add_argument("--model", metavar="PATH", help="where its checkpoint is now")
    part.add_argument(
        "--trust-remote-code", action="store_true", help="let the code of --model run"
    )
    _add_spec_arguments(check)


def _add_reproduce_arguments(reproduce: argparse.ArgumentParser) -> None:
    reproduce.add_argument(
        "source",
        type=Path,
        metavar="SOURCE",
        help="a trace, for its first bug; or a file that vllm-toy check reads",
    )
    reproduce.add_argument(
        "-o",
        "--out",
        type=Path,
        default=Path("reproduction"),
        metavar="DIR",
        help="a new or empty folder (default: %(default)s)",
    )
    reproduce.add_argument("--request", metavar="ID", help="in a trace, this request's first bug")
    _add_spec_arguments(reproduce)


def _add_spec_arguments(command: argparse.ArgumentParser) -> None:
    spec = command.add_argument_group(
        "what attention was meant to compute",
        "Tensors go in the file: attn_mask, key_indices, block_table and lse.",
    )
    spec.add_argument(
        "--layout", help="BHLD (default), BLHD, BLD (default for three axes) or packed NHD"
    )
    spec.add_argument(
        "--causal",
        "--is-causal",
        dest="is_causal",
        action=argparse.BooleanOptionalAction,
        help="a query sees only keys up to its position",
    )
    spec.add_argument(
        "--query-offset",
        type=offset,
        metavar="N",
        help="the position of the first query; or end, which puts the last one on the last key",
    )
    spec.add_argument(
        "--window",
        type=window,
        metavar="N",
        help="a query sees only keys fewer than N positions away; or LEFT,RIGHT as in "
        "FlashAttention, with -1 for no limit (--window=-1,8)",
    )
    spec.add_argument("--scale", type=float, help="default: head size ** -0.5")
    spec.add_argument("--softcap", type=float, help="the cap on logits")
    spec.add_argument("--seq-lens", type=lengths, metavar="N,N", help="lengths of packed sequences")
    for flag, text in (
        ("--cu-seqlens-q", "offsets of packed queries, from 0"),
        ("--cu-seqlens-k", "offsets of packed keys, from 0"),
        ("--cache-seqlens", "the keys of each sequence in a paged or padded cache"),
    ):
        spec.add_argument(flag, type=lengths, metavar="N,N", help=text)
    for flag in ("--k-scale", "--v-scale"):
        spec.add_argument(flag, type=numbers, metavar="X", help="one, or one per KV head")
    spec.add_argument("--sinks", type=numbers, metavar="X,X", help="one logit per head")
    spec.add_argument("--alibi-slopes", type=numbers, metavar="X,X", help="one slope per head")
    command.add_argument(
        "--dtype", help="what the kernel worked in, if the tensors were widened since"
    )
    command.add_argument(
        "--max-rows", type=int, metavar="N", help="check a seeded sample of N query rows"
    )
    command.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="an entry of the file that is no part of the spec; may be repeated",
    )


def _add_inspect_arguments(inspect: argparse.ArgumentParser) -> None:
    inspect.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    inspect.add_argument("--prompt", help="taken as it is, without a chat template")
    inspect.add_argument(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="may be repeated"
    )
    inspect.add_argument(
        "--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto"
    )
    inspect.add_argument("--device", default="cpu", help="as torch names it (default: cpu)")
    inspect.add_argument(
        "--attn-implementation", choices=("sdpa", "eager"), help="default: the model's"
    )
    inspect.add_argument(
        "--trust-remote-code", action="store_true", help="run the checkpoint's own code"
    )
    inspect.add_argument(
        "--save", metavar="DIR", help="where the trace goes (default: a temporary directory)"
    )


def _add_diff_arguments(diff: argparse.ArgumentParser) -> None:
    diff.add_argument(
        "traces",
        nargs=2,
        metavar="TRACE",
        help="recorded with --toy-shadow-parity or parity --save",
    )


def _add_control_arguments(control: argparse.ArgumentParser) -> None:
    control.epilog = (
        "Without a flag, it shows the settings. Exit codes: 0 done, 2 bad usage or input, "
        "3 some worker did not acknowledge the change in time."
    )
    control.add_argument("trace", metavar="DIR", help="the directory given to --toy-shadow")
    control.add_argument("--budget", metavar="SHARE", help="as --toy-shadow-budget")
    control.add_argument("--requests", metavar="N", help="as --toy-shadow-requests")
    pause = control.add_mutually_exclusive_group()
    pause.add_argument(
        "--pause", dest="paused", action="store_const", const=True, help="stop checking"
    )
    pause.add_argument(
        "--resume", dest="paused", action="store_const", const=False, help="check again"
    )
    control.add_argument(
        "--wait",
        type=float,
        default=5.0,
        metavar="SECONDS",
        help="how long to wait for the workers to acknowledge (default: %(default)s)",
    )


def _add_parity_arguments(parity: argparse.ArgumentParser) -> None:
    parity.add_argument(
        "--device", choices=("hpu", "cuda", "cpu"), help="default: the accelerator if there is one"
    )
    parity.add_argument("--save", metavar="DIR", help="write a trace, for vllm-toy diff")


def _add_verify_arguments(verify: argparse.ArgumentParser) -> None:
    verify.usage = "%(prog)s MODEL [options] [vLLM's engine flags]"
    verify.allow_abbrev = False  # A flag of vLLM's may be the start of one of ours.
    verify.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    verify.add_argument(
        "--url", help="judge the outputs of this running server instead of starting an engine"
    )
    verify.add_argument(
        "--stress",
        action="store_true",
        help="with --url, also send wide batches, long prompts and media; not for production",
    )
    verify.add_argument(
        "--prompt-logprobs",
        action="store_true",
        help="with --url, also judge the prompts' logprobs; asking for them kills some servers",
    )
    verify.add_argument(
        "--timeout",
        type=seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="an engine that gives no token for so long has stalled (default: %(default)g)",
    )
    verify.add_argument(
        "--quick",
        action="store_true",
        help="send only a few short built-in requests, which miss many faults",
    )
    verify.add_argument(
        "--no-reference",
        action="store_true",
        help="only compare the engine with itself, as for a model that transformers lacks",
    )
    verify.add_argument(
        "--narrow", action="store_true", help="on a bug, restart with one setting off at a time"
    )
    verify.add_argument(
        "--save",
        type=Path,
        metavar="DIR",
        help="where the cases of wrong parts go (default: beside vLLM's logs)",
    )
    verify.add_argument(
        "--reference-device",
        metavar="DEVICE",
        help="where the reference runs: cuda, or one such as cuda:1 (default: cpu, on all cores)",
    )
    apart = verify.add_argument_group("record here, and judge elsewhere")
    apart.add_argument(
        "--record",
        type=Path,
        metavar="DIR",
        help="ask the engine, keep what it did in this new or empty folder, and judge nothing",
    )
    apart.add_argument(
        "--recorded", type=Path, metavar="DIR", help="judge what --record kept, without vLLM"
    )
    own = verify.add_argument_group("your own requests", "Each adds to the built-in ones.")
    own.add_argument(
        "--prompt", action="append", default=[], metavar="TEXT", help="without a chat template"
    )
    own.add_argument(
        "--prompts",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a prompt on each line; or JSON with OpenAI requests, batch lines or ShareGPT",
    )
    own.add_argument(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="a picture"
    )
    own.add_argument(
        "--context",
        type=tokens,
        metavar="N",
        help="a prompt of N tokens, such as 32768; a long one is judged on a sample of its rows",
    )


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. `verify` leaves the flags that it does not know to vLLM."""
    root = parser()
    args, others = root.parse_known_args(argv)
    if args.command != "verify":
        return root.parse_args(argv)
    # Otherwise, the value of such a flag would have been taken for the model.
    if others and others[0].startswith("-") and argv.index(others[0]) < argv.index(args.model):
        root.error(f"MODEL must come before {others[0]}")
    args.engine_flags = others
    return args


def run_json(args: argparse.Namespace) -> dict[str, object]:
    """The JSON keys that it takes to repeat a run."""
    flags = without_secrets(tuple(getattr(args, "engine_flags", ())))
    return {"versions": installed_versions(), "engine_flags": flags}


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="vllm-toy", description="Is this attention right, up to rounding?", epilog=_EXIT_CODES
    )
    root.add_argument("--version", action="version", version=f"vllm-toy {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, judges: bool = True) -> argparse.ArgumentParser:
        epilog = _EXIT_CODES if judges else None
        sub = commands.add_parser(name, help=text, description=text, epilog=epilog)
        sub.add_argument(
            "--json", action="store_true", help="print one JSON object and nothing else"
        )
        if judges:
            sub.add_argument(
                "--fail-on",
                choices=("bug", "precision_loss"),
                default="bug",
                help="the mildest verdict that exits with 1",
            )
            sub.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
        return sub

    demo = command(
        "demo",
        "Serve two small models through vLLM, check them, and catch two planted faults.",
        judges=False,
    )
    verify = command("verify", "Judge a whole model on this device, and name the first wrong part.")
    report = command("report", "Sum up a trace by layer and by part.")
    control = command("control", "Pause shadow mode, or set its budget, as it runs.", judges=False)
    check = command("check", "Judge one attention call from saved tensors, or a saved case.")
    reproduce = command(
        "reproduce",
        "Turn an attention or RoPE failure into a script and its tensors, to send away.",
        judges=False,
    )
    diff = command("diff", "Find the layer where two machines part.")
    inspect = command("inspect", "Check every attention layer of a transformers model.")
    parity = command("parity", "Run this package's ops on a device, and judge every result.")
    command("doctor", "Show versions, plugins, the platform and known conflicts.", judges=False)

    demo.add_argument("--image", type=Path, metavar="FILE", help="your own picture")
    report.add_argument("trace", metavar="TRACE", help="the directory given to --toy-shadow")
    report.add_argument(
        "--request", metavar="ID", help="only this request, by the id that its client saw"
    )
    _add_control_arguments(control)
    _add_verify_arguments(verify)
    _add_check_arguments(check)
    _add_reproduce_arguments(reproduce)
    _add_diff_arguments(diff)
    _add_inspect_arguments(inspect)
    _add_parity_arguments(parity)
    for sub in (verify, report, diff, inspect):
        add_coverage_arguments(sub)
        sub.add_argument(
            "--html", type=Path, metavar="FILE", help="also write a self-contained page"
        )
    return root
