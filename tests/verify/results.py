"""Results as `verify` gives them, for the tests of what is built on them."""

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.results.report import CONFIGURED, PartResult, Report, RequestResult
from vllm_toy.results.skipped import Reason, Skipped

KINDS = {"input_layernorm": "norm", "self_attn": "attention", "mlp": "mlp"}


def request(name, wrong=(), traits=(), length=20, start=0):
    """It generates ten tokens. `wrong` holds positions."""
    positions = tuple(range(start, length + 9))
    ratios = tuple(30.0 if position in wrong else 1.0 for position in positions)
    verdict = Verdict.BUG if wrong else Verdict.ROUNDING
    return RequestResult(name, verdict, length, tuple(traits), positions, ratios, tuple(wrong))


def _part(name, kind, layer, verdict):
    if verdict == Verdict.UNCHECKED:
        return PartResult(name, kind, Finding(verdict), layer)
    if verdict == Verdict.ROUNDING:
        return PartResult(name, kind, Finding(verdict), layer, engines=(CONFIGURED,))
    evidence = ("Its output is 1.05 times the right one.",)
    finding = Finding(verdict, ("gain",), evidence=evidence, rows=90, budget_ratio=6.0)
    where = (1,), ("decode",), ("first",), "my cases/1.safetensors", (CONFIGURED,)
    return PartResult(name, kind, finding, layer, *where)


def verification(
    outputs=Verdict.ROUNDING, parts=None, layers=3, others=Verdict.ROUNDING, traits=(), gaps=()
):
    """`parts` gives verdicts by name, and `others` that of the rest."""
    places = [("model.embed_tokens", "embedding", None)]
    for index in range(layers):
        layer = f"model.layers.{index}"
        places += [(f"{layer}.{name}", kind, layer) for name, kind in KINDS.items()]
    places.append(("logits", "logits", None))
    if others == Verdict.UNCHECKED:
        gaps = (*gaps, Skipped(Reason.PARTS_HIDDEN, "the parts", "the engine is compiled"))
    wrong = (22, 23) if outputs == Verdict.BUG else ()
    return Report(
        "org/model",
        "cuda",
        "bfloat16",
        parts=tuple(_part(*place, (parts or {}).get(place[0], others)) for place in places),
        outputs=Finding(outputs),
        requests=(request("first", wrong, traits), request("second")),
        unchecked=tuple(gaps),
    )
