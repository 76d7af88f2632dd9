"""Finds the rows in which rounding may make a router choose otherwise, and reroutes them.

The exact run notes each choice, and the noisy runs measure how far its scores move. Rerouted runs
then choose otherwise wherever the margin allows it. Only what they show is excused.
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_PICKS = {"topk", "max", "argmax", "min", "argmin"}
_SORTS = {"sort", "argsort"}
_THRESHOLDS = {"gt", "ge", "lt", "le"}  # PhiMoE weighs only the experts that are near the best.
DECISIONS = _PICKS | _SORTS | _THRESHOLDS

_TIE = 5.0 * math.sqrt(2)  # The margin, in deviations of a score, within which either may win.
_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_NEAR_THRESHOLD = 3  # The scores whose noise is measured.
# Where the routings are too many to run, a row may move this many times as far as in those run.
_REACH = 2.0
# A noisy run that routes a row otherwise says nothing of its rounding. In multiples of the
# typical noise, this is the most that a tied row is granted.
TIED_NOISE = 3.0


def has_router(model: nn.Module) -> bool:
    """Whether a model has a mixture of experts, by the names of its weights."""
    names = (name for name, _ in model.named_parameters())
    return any(word in name for name in names for word in ("expert", "router", "moe"))


def experts_per_token(config: object) -> int:
    """Read it from a text model's configuration."""
    stated = next(filter(None, (getattr(config, name, None) for name in _TOP_K)), 1)
    return max(stated) if isinstance(stated, list) else stated  # Some state it for each layer.


@dataclass(eq=False)
class Choice:
    """One decision of a router, as the exact run made it."""

    place: object  # The last point that the run had passed.
    name: str  # Of the op.
    width: int  # The number of candidates.
    picked: Tensor  # [rows, k]: the winners. A threshold has none.
    watched: Tensor  # [rows, m]: the candidates that decide it
    scores: Tensor  # [rows, m]: theirs
    squared_noise: list[Tensor] = field(default_factory=list)  # [rows, 1] for each noisy run
    rivals: Tensor | None = None  # [rows]: how many other outcomes lie within rounding

    def squared_move(self, scores: Tensor) -> Tensor:
        """The mean squared distance of another run's `scores` from these, `[rows, 1]`."""
        moved = scores.gather(1, self.watched) - self.scores
        return moved.nan_to_num(0.0, 0.0, 0.0).square().mean(dim=1, keepdim=True)


class Role(enum.Enum):
    """What a run does at each decision of a router."""

    EXACT = enum.auto()  # It notes the choice.
    NOISY = enum.auto()  # It measures how far the scores move.
    CONTRARY = enum.auto()  # It decides every tie the other way.
    RANDOM = enum.auto()  # It decides each tie by chance.


class Routing:
    """Follows the routers of one run. `shared` holds the choices of the exact run, made first."""

    def __init__(self, shared: dict[object, Choice], role: Role, seed: int = 0) -> None:
        self._shared = shared
        self._role = role
        self._num_rows = 0
        self._generator = torch.Generator().manual_seed(seed)
        self._place: object = None
        self._count = 0
        self._width = 0  # Of the last pick since `place`.

    def passed(self, place: object, num_rows: int) -> None:
        """Note where the run is, so that runs which skip layers can match their choices."""
        self._place = place
        self._num_rows = num_rows
        self._count = 0
        self._width = 0

    def decide(
        self,
        name: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        noted: list[Choice],
    ) -> Any:
        """Return the op's `result`, or another if this run reroutes. New choices join `noted`."""
        scores = self._scores(name, args, kwargs, result)
        if scores is None:
            return result
        scores = scores.cpu()  # Choices are kept, and ties drawn, there on any device.
        key = (self._place, self._count)
        self._count += 1
        self._width = scores.shape[1]
        if self._role == Role.EXACT:
            self._shared[key] = _choice(self._place, name, scores, result)
            noted.append(self._shared[key])
            return result
        choice = self._shared.get(key)
        if choice is None or (choice.name, choice.width) != (name, scores.shape[1]):
            return result
        if self._role == Role.NOISY:
            choice.squared_noise.append(choice.squared_move(scores))
            return result
        nudge = self._nudge(choice, scores).view(args[0].shape).to(args[0].device)
        other = func(
            args[0] + (-nudge if _is_reversed(name, args, kwargs) else nudge), *args[1:], **kwargs
        )
        if isinstance(other, Tensor):
            return other
        values = args[0].gather(-1, other.indices.view(*args[0].shape[:-1], -1))
        return type(other)((values.view(other.indices.shape), other.indices))

    def _scores(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> Tensor | None:
        """An op's scores, `[rows, candidates]`, best highest. None unless it decides each row."""
        x = args[0] if args else None
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2:
            return None
        if x.shape[:-1].numel() != self._num_rows or x.shape[-1] < 2:
            return None
        if name in _THRESHOLDS:
            if x.shape[-1] != self._width or len(args) < 2 or result.shape != x.shape:
                return None
            # The best expert's distance from itself is zero on any device.
            return (x - args[1]).where(x != 0, math.nan).flatten(0, -2)
        position = 2 if name == "topk" else 1
        default = -1 if name == "topk" or name in _SORTS else None
        axis = args[position] if len(args) > position else kwargs.get("dim", default)
        if not isinstance(axis, int) or axis % x.ndim != x.ndim - 1:
            return None
        return (-x if _is_reversed(name, args, kwargs) else x).flatten(0, -2)

    def _nudge(self, choice: Choice, scores: Tensor) -> Tensor:
        """Return what to add to the scores to reroute ties, and count each row's rivals."""
        if not choice.squared_noise:
            return torch.zeros_like(scores)
        # A token that was rerouted earlier moves the scores by more than rounding does.
        margin = _TIE * torch.stack(choice.squared_noise).mean(dim=0).sqrt()
        margin = margin + choice.squared_move(scores).sqrt()
        rivals, contrary = _contest(choice, scores, margin)
        choice.rivals = rivals if choice.rivals is None else rivals.maximum(choice.rivals)
        if self._role == Role.CONTRARY:
            return contrary * margin
        chance = torch.rand(scores.shape, generator=self._generator) - 0.5
        return chance * margin * (2 if choice.name in _THRESHOLDS else 1) * ~scores.isnan()


def _is_reversed(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the lowest score wins."""
    if name == "topk":
        return not (args[3] if len(args) > 3 else kwargs.get("largest", True))
    return name in ("min", "argmin")


def _choice(place: object, name: str, scores: Tensor, result: Any) -> Choice:
    num_rows, width = scores.shape
    picked = torch.empty(num_rows, 0, dtype=torch.long)
    if name in _THRESHOLDS:
        distance = scores.abs().nan_to_num(math.inf, math.inf)
        watched = distance.topk(min(width, _NEAR_THRESHOLD), largest=False).indices
    elif name in _SORTS:
        watched = scores.argsort(descending=True)
    else:
        picked = (result if isinstance(result, Tensor) else result.indices).reshape(num_rows, -1)
        picked = picked.to("cpu", copy=True)
        watched = scores.topk(min(width, picked.shape[1] + 1)).indices
    return Choice(place, name, width, picked, watched, scores.gather(1, watched))


def _contest(choice: Choice, scores: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's number of rivals, and the nudge, in margins, that overturns its ties."""
    if choice.name in _THRESHOLDS:
        is_close = scores.abs() <= margin
        return is_close.sum(dim=1), -scores.sign().nan_to_num(0.0) * is_close
    if choice.name in _SORTS:  # The cut comes later, so any two neighbours may matter.
        ranked = scores.sort(descending=True)
        is_close = (-ranked.values.diff() <= margin).float()
        moves = nn.functional.pad(is_close, (1, 0)) - nn.functional.pad(is_close, (0, 1))
        nudge = torch.zeros_like(scores).scatter(1, ranked.indices, moves / 2)
        return is_close.sum(dim=1).long(), nudge
    is_picked = torch.zeros_like(scores, dtype=torch.bool).scatter(1, choice.picked, True)
    k = choice.picked.shape[1]
    if k == choice.width:
        return torch.zeros(len(scores), dtype=torch.long), torch.zeros_like(scores)
    ranked_scores = scores.sort(descending=True).values
    leads = ranked_scores[:, :k, None] - ranked_scores[:, None, k:]
    return (leads <= margin[..., None]).sum(dim=(1, 2)), 0.5 - is_picked.float()


def reroutings(shared: dict[object, Choice], count: int) -> list[Routing]:
    """The routings of `count` runs that decide ties otherwise. They follow the noisy runs."""
    roles = [Role.RANDOM if seed else Role.CONTRARY for seed in range(count)]
    return [Routing(shared, role, seed) for seed, role in enumerate(roles)]


def rivals_of(choices: Sequence[Choice], rows: Tensor) -> Tensor:
    """How many other outcomes these rows have within rounding, over all of `choices`."""
    total = torch.zeros_like(rows)
    for choice in choices:
        if choice.rivals is not None and len(choice.rivals) > rows.max():
            total += choice.rivals[rows]
    return total


def unexplained(error: Tensor, nearest: Tensor, reach: Tensor, is_only_rival: Tensor) -> Tensor:
    """What is left of each row's error, given the runs that may have routed otherwise.

    `nearest` is the device's distance from the nearest of them, and `reach` the most that one
    moved the row. A row with a single other routing must match it.
    """
    beyond = (error - _REACH * reach.nan_to_num(0.0, 0.0)).clamp(min=0)
    return error.where(is_only_rival, beyond).fmin(nearest)


def used_experts(
    model: PreTrainedModel, choices: Sequence[Choice], rows: Tensor
) -> dict[object, Tensor]:
    """By router, a mask of the experts that these rows went to."""
    k = experts_per_token(model.config.get_text_config())  # Cuts a sort.
    used: dict[object, Tensor] = {}
    for choice in choices:
        picked = choice.watched[:, :k] if choice.name in _SORTS else choice.picked
        if len(picked) <= rows.max():
            continue
        mask = torch.zeros(choice.width, dtype=torch.bool).index_fill(
            0, picked[rows].flatten(), True
        )
        earlier = used.get(choice.place)
        if earlier is None or len(earlier) < len(mask):  # A choice of groups is narrower.
            used[choice.place] = mask
        elif len(earlier) == len(mask):
            used[choice.place] = earlier | mask
    return used
