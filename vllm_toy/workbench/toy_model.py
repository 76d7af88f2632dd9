"""`ToyModel`, the public interface of the workbench."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from torch import Tensor, nn

from vllm_toy.errors import InputError
from vllm_toy.workbench.evaluation import CustomAttention, Evaluation, evaluate_run
from vllm_toy.workbench.finder import AttentionFinder, FoundCall
from vllm_toy.workbench.generation import GenerationStep, generate_steps
from vllm_toy.workbench.graph import Node, NodeFilter, OpGraph, Prediction
from vllm_toy.workbench.tracing import DynamicShapes, ExportedModel, HookedModel, ModelInputs

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_position")


class _TracedRun(NamedTuple):
    nodes: list[Node]
    calls: list[FoundCall]
    padding: Tensor | None  # The `attention_mask` among the inputs.


def _positional_names(model: nn.Module) -> list[str]:
    """The names of `forward`'s positional parameters, without those for the cache.

    GPT-2 takes its cache before its mask, but (input_ids, attention_mask) should still work.
    """
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    return [name for name in names if name not in _CACHE_ARGUMENTS]


class ToyModel:
    """Records a model's ops and judges its attention calls. The model itself is left as it is.

    `example_inputs` is a tuple, or a mapping of keyword inputs. `keep` (patterns of a node's name,
    op or module, or a function of the node) and `max_bytes` limit what `predict` returns.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Tensor | Iterable[object] | Mapping[str, object],
        dynamic_shapes: DynamicShapes = None,
        *,
        mode: Literal["export", "hooks"] = "export",
        keep: NodeFilter = None,
        max_bytes: int = 2**30,
    ) -> None:
        if mode not in ("export", "hooks"):
            raise InputError(f"mode must be 'export' or 'hooks', not {mode!r}")
        self._model = model
        self._keep = keep
        self._max_bytes = max_bytes
        self._names = _positional_names(model)
        if isinstance(example_inputs, Mapping):
            self._example = self._bind((), dict(example_inputs))
        elif isinstance(example_inputs, Tensor):
            self._example = self._bind((example_inputs,), {})
        else:
            self._example = self._bind(tuple(example_inputs), {})
        self._runner: HookedModel | ExportedModel
        if mode == "hooks":
            self._runner = HookedModel(model)
        else:
            self._runner = ExportedModel(model, self._example, dynamic_shapes)
        self._last: _TracedRun | None = None

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> ModelInputs:
        """Name positional inputs where possible, so that inputs may come either way."""
        if len(args) > len(self._names):
            return ModelInputs(args, kwargs)
        named = dict(zip(self._names, args, strict=False))
        return ModelInputs((), named | kwargs)

    def predict(self, *inputs: object, **keyword_inputs: object) -> Prediction:
        """Run the model. Later calls of `evaluation` are about this run."""
        bound = self._bind(inputs, keyword_inputs)
        self._last = None  # If this run fails, the one before must not stand in for it.
        graph = OpGraph(self._keep, self._max_bytes)
        finder = AttentionFinder()
        output = self._runner.run(bound, graph, finder)
        mask = bound.kwargs.get("attention_mask")
        padding = mask if isinstance(mask, Tensor) else None
        self._last = _TracedRun(graph.nodes, finder.calls, padding)
        return Prediction(output, graph.values, graph.skipped)

    def _last_run(self) -> _TracedRun:
        if self._last is None:
            self.predict(*self._example.args, **self._example.kwargs)
        assert self._last is not None
        return self._last

    @property
    def nodes(self) -> list[Node]:
        """Every node of the last run, in order."""
        return self._last_run().nodes

    def evaluation(
        self, attention: Callable[..., object] | None = None, *, as_numpy: bool = False
    ) -> Evaluation:
        """Judge each attention call of the last run, or of the example inputs.

        `attention(query, key, value, ...)` is judged on the same inputs, as `custom_finding`.
        It gets those of `attn_mask` (or `mask`), `scale`, `softcap` and `sinks` that it names.
        """
        run = self._last_run()
        custom = None if attention is None else CustomAttention(attention, as_numpy)
        return evaluate_run(self._model, run.nodes, run.calls, run.padding, custom)

    def generate(self, input_ids: Tensor, max_new_tokens: int = 8) -> Iterator[GenerationStep]:
        """Decode greedily with the model's cache, step by step, without the exported graph."""
        return generate_steps(self._model, input_ids, max_new_tokens)
