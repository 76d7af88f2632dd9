"""The reference on a device that refuses tensors of the CPU, as a GPU does."""

import pytest

from tests.gaudi import bed
from tests.verify.references import in_float8

_CHECK = ["python", "-m", "tests.verify.on_a_device", "hpu"]


def test_quantised_experts_give_the_cpus_results(checkpoint, tmp_path):
    bed.output_of(*_CHECK, in_float8(checkpoint("qwen3_moe"), tmp_path))


@pytest.mark.thorough
def test_other_families_give_the_cpus_results(checkpoint):
    families = ("gemma2", "bloom", "deepseek_v3", "qwen3_next", "pixtral", "gemma3_vision")
    bed.output_of(*_CHECK, *map(checkpoint, (*families, "qwen2_5_vl", "qwen3_vl")))
