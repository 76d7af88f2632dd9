"""The live reference stays the same size, however many different tokens it sees."""

import psutil
import torch

from tests.support.checkpoints import write_decoder
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import Formats, Source

VOCABULARY = 2**17  # At width 128, the table takes 64 MiB in float32.


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def test_the_embedding_table_does_not_fill(tmp_path):
    write_decoder(tmp_path, "llama", vocab_size=VOCABULARY, tie_word_embeddings=True)
    reference = ReferenceModel(Checkpoint(Source(str(tmp_path))), Formats("float32"))
    embedding = reference.model.get_input_embeddings()

    def embed(ids):
        return torch.nn.Embedding.forward(embedding, ids)

    embedding.forward = embed  # Without the taps, which need a run.
    first = embedding(torch.arange(8)).clone()
    before = private_bytes()
    for ids in torch.arange(VOCABULARY).split(256):
        embedding(ids)
    assert private_bytes() - before < 40 * 2**20
    assert torch.equal(embedding(torch.arange(8)), first)
