"""A part that is wrong on one request."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from vllm_toy.oracle.modules.rows import Rows
from vllm_toy.oracle.modules.spec import PartSpec
from vllm_toy.oracle.modules.trial import Meeting
from vllm_toy.reference.model import ReferenceModel


@dataclass(frozen=True)
class Failure:
    reference: ReferenceModel
    spec: PartSpec
    tensors: Mapping[str, Tensor]  # The case's.
    meeting: Meeting
    rows: Rows  # Those of the meeting that were judged.
    wrong: Tensor  # A mask over `rows`.
    may_rerun: bool  # Whether causes that cost further runs of the reference are worth trying.

    @property
    def got(self) -> Tensor:
        """The device's result in all the meeting's rows, `[rows, width]`."""
        return next(iter(self.meeting.observed.by_rank.values()))

    @property
    def is_everywhere(self) -> bool:
        return bool((self.wrong | self.rows.is_tied).all())

    def setting(self, name: str) -> float | None:
        """A number in the text model's configuration."""
        value = getattr(self.reference.model.config.get_text_config(), name, None)
        return float(value) if isinstance(value, int | float) else None
