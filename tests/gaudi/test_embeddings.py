"""A BERT on vllm-gaudi, which pads with an id that lies outside the embedding's table."""

import json

import pytest
import torch
import transformers

from tests.gaudi import bed
from tests.support.traces import toy_json

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = ("A cat sat.", "The weather is fine today, and the trains run on time.")


@pytest.mark.thorough
def test_a_batch_is_embedded_with_and_without_shadow_mode(tmp_path):
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "GAUDI_BED_CACHE_GIB": "0.05"}
    script = "tests.gaudi.embedding_script"
    bed.output_of("python", "-m", script, tmp_path, MODEL, *PROMPTS, **variables)
    results = json.loads((tmp_path / "embeddings.json").read_text())
    assert results["shadowed"] == results["plain"]

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL)
    for prompt, embedding in zip(PROMPTS, results["plain"], strict=True):
        with torch.no_grad():
            mean = model(**tokenizer(prompt, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert torch.cosine_similarity(mean, torch.tensor(embedding), dim=0) > 0.999

    code, report = toy_json("report", tmp_path / "trace")
    assert (code, len(report["layers"])) == (3, 6)
    assert all(layer["unchecked"] for layer in report["layers"])  # Its attention is not causal.
