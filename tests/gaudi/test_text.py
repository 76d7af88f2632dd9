"""The tokenizer and the detokenizer of vLLM 0.26, under vllm-gaudi."""

import json

import pytest

from tests.gaudi import bed
from tests.support.chats import with_chats


@pytest.mark.thorough
def test_llm_chat_gives_a_multimodal_model_bos_twice(checkpoint, tmp_path):
    """Unmodified vLLM 0.26 has this bug, and later releases do not. Its server is right."""
    model = with_chats(checkpoint("gemma3_vision"), tmp_path / "model")
    options = {"max_model_len": 512, "max_num_seqs": 4, "block_size": bed.BLOCK_SIZE}
    result = tmp_path / "found.json"
    script = ["python", "-m", "tests.verify.text_only", result, model, json.dumps(options)]
    bed.output_of(*script, GAUDI_BED_CACHE_GIB="0.02")
    found = json.loads(result.read_text())
    assert found["parts"] == {
        "tokenizer": ["bug", "double_bos", "a chat through LLM.chat"],
        "detokenizer": ["rounding"],
    }, found["text"]
    assert not [gap for gap in found["gaps"] if "refused" in gap]
