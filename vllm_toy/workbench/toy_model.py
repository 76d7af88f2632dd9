"""`ToyModel`: the workbench's front door."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from torch import Tensor, nn

from vllm_toy.errors import InputError
from vllm_toy.workbench.evaluation import Evaluation, evaluate
from vllm_toy.workbench.finder import Finder
from vllm_toy.workbench.generation import GenerationStep, follow
from vllm_toy.workbench.running import Exported, Hooked
from vllm_toy.workbench.tape import Filter, Node, Prediction, Tape

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_position")


class ToyModel:
    """A model that can be looked into. The model itself is left as it is.

    `example_inputs` is a tuple, or a mapping of keyword inputs. `keep` (patterns of a node's name,
    op or module, or a function of the node) and `max_bytes` limit what `predict` returns.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any,
        dynamic_shapes: Any = None,
        *,
        mode: Literal["export", "hooks"] = "export",
        keep: Filter = None,
        max_bytes: int = 2**30,
    ) -> None:
        if mode not in ("export", "hooks"):
            raise InputError(f"mode must be 'export' or 'hooks', not {mode!r}")
        self._model, self._keep, self._max_bytes = model, keep, max_bytes
        parameters = inspect.signature(model.forward).parameters.values()
        # GPT-2 takes its cache before its mask, but (input_ids, attention_mask) should still work.
        self._names = [
            p.name
            for p in parameters
            if p.kind == p.POSITIONAL_OR_KEYWORD and p.name not in _CACHE_ARGUMENTS
        ]
        if isinstance(example_inputs, Mapping):
            self._example = self._bind((), dict(example_inputs))
        else:
            self._example = self._bind(
                (example_inputs,) if isinstance(example_inputs, Tensor) else tuple(example_inputs),
                {},
            )
        self._run = (
            Hooked(model) if mode == "hooks" else Exported(model, *self._example, dynamic_shapes)
        )
        self._last: tuple[Tape, Finder, Any] | None = None

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """By name where possible, so that inputs may come either way."""
        return (
            (args, kwargs)
            if len(args) > len(self._names)
            else ((), dict(zip(self._names, args, strict=False)) | kwargs)
        )

    def predict(self, *inputs: Any, **keyword_inputs: Any) -> Prediction:
        """Run the model. Later calls of `evaluation` are about this run."""
        args, kwargs = self._bind(inputs, keyword_inputs)
        tape, finder, self._last = Tape(self._keep, self._max_bytes), Finder(), None
        output = self._run(args, kwargs, tape, finder)
        self._last = (tape, finder, kwargs.get("attention_mask"))
        return Prediction(output, tape.values, tape.skipped)

    def _last_run(self) -> tuple[Tape, Finder, Any]:
        if self._last is None:
            self.predict(*self._example[0], **self._example[1])
        assert self._last is not None
        return self._last

    @property
    def nodes(self) -> list[Node]:
        """Every node of the last run, in order."""
        return self._last_run()[0].nodes

    def evaluation(
        self, attention: Callable[..., Any] | None = None, *, as_numpy: bool = False
    ) -> Evaluation:
        """Judge each attention call of the last run, or of the example inputs.

        `attention(query, key, value, ...)` is judged on the same inputs, as `custom_finding`.
        It gets those of `attn_mask` (or `mask`), `scale`, `softcap` and `sinks` that it names.
        """
        _, finder, padding = self._last_run()
        causal = {
            path
            for path, module in self._model.named_modules()
            if getattr(module, "is_causal", False) is True
        }
        padding = padding if isinstance(padding, Tensor) else None
        return Evaluation(
            [
                evaluate(call, padding, call.node.module in causal, attention, as_numpy)
                for call in finder.calls
            ]
        )

    def generate(self, input_ids: Tensor, max_new_tokens: int = 8) -> Iterator[GenerationStep]:
        """Decode greedily with the model's cache, one step at a time. It does not use the graph."""
        return follow(self._model, input_ids, max_new_tokens)
