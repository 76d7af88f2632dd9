"""Faults in one attention layer that strike one path of the engine, and spare the others."""

import contextlib
import itertools
from unittest import mock

import torch

from tests.support import faults

_FLOAT8_ERROR = 0.03  # Relative, of a typical value.


def _sequences(metadata):
    """Each sequence's rows in the step, and how many of its tokens came before them."""
    starts = metadata.query_start_loc.tolist()
    for (start, end), length in zip(
        itertools.pairwise(starts), metadata.seq_lens.tolist(), strict=False
    ):
        yield slice(start, end), length - (end - start)


def _reverse_decoded_heads(metadata, output):
    for rows, earlier in _sequences(metadata):
        if earlier and rows.stop - rows.start == 1:
            output[rows] = output[rows].flip(1)


@faults._kernel
def in_decode(run, query, metadata, output):
    run()
    _reverse_decoded_heads(metadata, output)


@faults._kernel
def in_the_batch(run, query, metadata, output):
    """Every sequence of a step reads the first one's blocks."""
    run(block_table=metadata.block_table[:1].expand_as(metadata.block_table))


def in_the_cache(layer):
    """A request that starts from cached blocks finds them zeroed. Its twin has other blocks."""
    computed = {}  # By its first block, how far a sequence had got.

    def change(run, query, metadata, output):
        cache = layer.kv_cache
        for table, (rows, earlier) in zip(metadata.block_table, _sequences(metadata), strict=False):
            if earlier < computed.get(int(table[0]), 0):
                cache.view(torch.uint8)[table[: earlier // cache.shape[2]].long()] = 0
            computed[int(table[0])] = earlier + rows.stop - rows.start
        run()

    return faults._kernel(change)(layer)


@faults._kernel
def not_finite(run, query, metadata, output):
    run()
    output[:] = torch.nan


def _model(llm):
    """The model of an engine in this process."""
    [model] = llm.apply_model(lambda model: model)
    return model


def attention_layers(llm):
    from vllm.model_executor.layers.attention import Attention

    return [module for module in _model(llm).modules() if isinstance(module, Attention)]


@contextlib.contextmanager
def rounding_differently(llm, seed=0, decodes_in_float8=False):
    """Imitate a device whose kernels round in another way in every step, unlike the host's."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.linear import LinearBase

    generator = torch.Generator().manual_seed(seed)

    def noisy(x, size):
        return (x.float() * (1 + size * torch.randn(x.shape, generator=generator))).to(x.dtype)

    def round_again(module, inputs, result):
        output = result[0] if isinstance(result, tuple) else result
        output.copy_(noisy(output, torch.finfo(output.dtype).eps / 2))

    @faults._kernel
    def from_float8(run, query, metadata, output):
        later = [rows for rows, earlier in _sequences(metadata) if earlier]
        query = query.clone()
        for rows in later:
            query[rows] = noisy(query[rows], _FLOAT8_ERROR)
        run(query)
        for rows in later:
            output[rows] = noisy(output[rows], _FLOAT8_ERROR)

    with contextlib.ExitStack() as changes:
        for module in _model(llm).modules():
            if isinstance(module, LinearBase | Attention):
                changes.enter_context(module.register_forward_hook(round_again))
        for layer in attention_layers(llm) if decodes_in_float8 else ():
            changes.enter_context(from_float8(layer))
        yield


class WrongInDecode:
    """For --worker-extension-cls."""

    def init_worker_extension(self):
        from vllm_toy.host.attention import HostAttention

        sound = HostAttention.forward

        def forward(impl, layer, query, key, value, cache, metadata, output, **options):
            sound(impl, layer, query, key, value, cache, metadata, output, **options)
            if metadata is not None:
                _reverse_decoded_heads(metadata, output)
            return output

        mock.patch.object(HostAttention, "forward", forward).start()
