"""A worker whose metadata and cache are laid out as vllm-gaudi's, around one real layer."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

BLOCK, BLOCKS, HEADS, KV_HEADS, SIZE = 8, 16, 4, 2, 32


def block_slots(blocks):
    return (blocks[:, None] * BLOCK + torch.arange(BLOCK)).flatten()


class Impl:
    """Returns its output, and reads the cache through the metadata alone."""

    supports_quant_query_input = False

    def __init__(self, *args, **kwargs):
        pass

    def forward(self, layer, query, key, value, kv_cache, attn_metadata):
        metadata, slots = attn_metadata, attn_metadata.slot_mapping.flatten()
        for cache, new in zip(kv_cache, (key, value), strict=False):
            cache[slots] = new.view(-1, KV_HEADS, SIZE)  # Padding is -1: the spare block.
        rows = query.view(*metadata.slot_mapping.shape, HEADS, SIZE)
        output = torch.zeros_like(rows)
        for row, new_slots in enumerate(metadata.slot_mapping):
            if (count := int((new_slots >= 0).sum())) == 0:
                continue
            if not metadata.is_prompt:
                ours = metadata.block_groups == row
                used = torch.arange(BLOCK) < metadata.block_usage[ours, None]
                seen = block_slots(metadata.block_list[ours])[used.flatten()]
            elif metadata.block_list is None:
                seen = new_slots[:count]
            else:
                context = block_slots(metadata.block_list.view(len(rows), -1)[row])
                seen = torch.cat([context[: metadata.context_lens_tensor[row]], new_slots[:count]])
            q, k, v = (
                x.transpose(0, 1) for x in (rows[row, :count], kv_cache[0][seen], kv_cache[1][seen])
            )
            mask = torch.ones(count, len(seen), dtype=torch.bool).tril(len(seen) - count)
            output[row, :count] = F.scaled_dot_product_attention(
                q, k, v, mask, enable_gqa=True
            ).transpose(0, 1)
        return output.view(query.shape)


def padded(rows):
    return nn.utils.rnn.pad_sequence(
        [*rows, torch.tensor([-1])], batch_first=True, padding_value=-1
    )


class Runner:
    def __init__(self, layer):
        self.layer, self.tables, self.spoil = layer, {}, lambda metadata: None
        self.cache = (*torch.randn(2, (BLOCKS + 1) * BLOCK, KV_HEADS, SIZE).bfloat16(), None, None)
        group = SimpleNamespace(
            layer_names=["attn"], kv_cache_spec=SimpleNamespace(block_size=BLOCK)
        )
        self.kv_cache_config = SimpleNamespace(kv_cache_groups=[group])

    def _resolve_block(self, block):
        return BLOCKS - 1 - block  # As after defragmentation.

    def execute_model(self, scheduler_output, warmup_mode=False):
        self.work = scheduler_output.work

    def sample_tokens(self, grammar_output=None):
        for is_prompt in (True, False):
            if work := [item for item in reversed(self.work) if (item[2] > 1) == is_prompt]:
                self._forward(work, is_prompt)

    def _forward(self, work, is_prompt):
        """`work` lists (blocks, start, length)."""
        tables = [
            torch.tensor([self._resolve_block(block) for block in blocks]) for blocks, _, _ in work
        ]
        slots = padded(
            block_slots(t)[start : start + n] for t, (_, start, n) in zip(tables, work, strict=True)
        )
        metadata = SimpleNamespace(
            is_prompt=is_prompt, slot_mapping=slots, block_list=None, seq_lens_tensor=None
        )
        if is_prompt:
            metadata.seq_lens_tensor = (slots >= 0).sum(dim=1)
            metadata.context_lens_tensor = torch.tensor([start for _, start, _ in work] + [0])
            if metadata.context_lens_tensor.any():
                metadata.block_list = padded(tables).flatten()
        else:
            entries = sorted(
                (int(block), row, min(BLOCK, work[row][1] + 1 - index * BLOCK))
                for row, table in enumerate(tables)
                for index, block in enumerate(table)
            )
            metadata.block_list, metadata.block_groups, usage = torch.tensor(
                [*entries, (BLOCKS, -1, 1)]
            ).T
            metadata.block_usage = usage.bfloat16()
        self.spoil(metadata)
        shape = slots.shape if is_prompt else [slots.numel()]
        query, key, value = (
            (1.7 * torch.randn(*shape, heads * SIZE)).bfloat16()
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        self.layer.impl.forward(self.layer, query, key, value, self.cache, metadata)


class Worker:
    rank = 0

    def __init__(self, config):
        model = SimpleNamespace(
            served_model_name="stand-in",
            dtype=torch.bfloat16,
            multimodal_config=None,
            is_multimodal_model=False,
            using_transformers_backend=lambda: False,
            get_total_num_kv_heads=lambda: KV_HEADS,
        )
        parts = {
            name: getattr(config, name)
            for name in ("compilation_config", "parallel_config", "speculative_config")
        }
        self.vllm_config = SimpleNamespace(model_config=model, **parts)

    def load_model(self):
        from vllm.model_executor.layers.attention import Attention
        from vllm.v1.attention.backend import AttentionBackend

        class Backend(AttentionBackend):
            get_name = staticmethod(lambda: "CUSTOM")
            get_impl_cls = staticmethod(lambda: Impl)

        layer = Attention(HEADS, SIZE, SIZE**-0.5, KV_HEADS, prefix="attn", attn_backend=Backend)
        self.model = nn.ModuleDict({"qkv": nn.Linear(1, 1), "attn": layer})
        self.model_runner = Runner(self.model.attn)

    def get_model(self):
        return self.model

    def compile_or_warm_up_model(self):
        self.model_runner._forward([([0], 0, 5)], is_prompt=True)

    def shutdown(self):
        pass

    def step(self, new=(), running=()):
        """Each request is (id, blocks, start, length), and its prompt has 20 tokens."""
        added = [blocks[len(self.model_runner.tables[name]) :] for name, blocks, _, _ in running]
        self.model_runner.tables |= {name: blocks for name, blocks, _, _ in (*new, *running)}
        scheduled = SimpleNamespace(
            scheduled_new_reqs=[
                SimpleNamespace(
                    req_id=name,
                    prompt_token_ids=[0] * 20,
                    mm_features=[],
                    block_ids=[blocks],
                    num_computed_tokens=start,
                )
                for name, blocks, start, _ in new
            ],
            scheduled_cached_reqs=SimpleNamespace(
                req_ids=[item[0] for item in running],
                new_block_ids=[[blocks] for blocks in added],
                num_computed_tokens=[item[2] for item in running],
                resumed_req_ids=set(),
            ),
            num_scheduled_tokens={name: length for name, _, _, length in (*new, *running)},
            scheduled_encoder_inputs={},
            finished_req_ids=set(),
            preempted_req_ids=None,
            work=[item[1:] for item in (*new, *running)],
        )
        self.model_runner.execute_model(scheduled)
        self.model_runner.sample_tokens()
