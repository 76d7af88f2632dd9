"""Both towers at module level. CI also runs this under vLLM 0.26."""

import random

import pytest
import torch
from torch.testing import assert_close

from tests.support import gaudi
from tests.support.checkpoints import VISION, randomise
from tests.support.modules import pixels, stock_tower
from vllm_toy.errors import UnsupportedError
from vllm_toy.models.pixtral import replace_tower
from vllm_toy.ops.hpu import LARGEST_BATCHED, buckets_up_to

GRIDS = [(6, 11), (14, 3), (1, 1), (9, 17)]
CLOSE = {"atol": 3e-4, "rtol": 0}  # Outputs reach about 8.
forms = pytest.mark.parametrize("form", ["mistral", "hf"])


def our_tower(form, **changes):
    replace_tower(tower := stock_tower(form, **changes))
    return tower


@forms
@pytest.mark.parametrize(
    "sizes", [{}, {"hidden_size": 208, "num_attention_heads": 2, "head_dim": 104}]
)
def test_it_matches_stock_vllm_with_the_very_same_parameters(form, sizes, monkeypatch):
    tower, images = stock_tower(form, **sizes), pixels(GRIDS)
    with monkeypatch.context() as patch:
        patch.setattr("vllm_toy.ops.interface.BACKENDS", {})  # Any use of our ops would raise.
        expected = tower(images)
    parameters = dict(tower.named_parameters())
    replace_tower(tower)
    replace_tower(tower)
    assert {name: id(x) for name, x in tower.named_parameters()} == {
        name: id(x) for name, x in parameters.items()
    }
    assert_close(tower(images), expected, **CLOSE)
    monkeypatch.setattr("vllm_toy.ops.cpu.MAX_PATCHES", 1)
    assert_close(tower(images), expected, **CLOSE)


def test_several_feature_layers_match_stock_vllm():
    images = pixels(GRIDS)
    assert_close(
        our_tower("hf")(images, select_layers=[1, -1]),
        stock_tower("hf")(images, select_layers=[1, -1]),
        **CLOSE,
    )


def test_it_matches_transformers():
    from transformers import PixtralVisionConfig, PixtralVisionModel

    theirs, ours = randomise(PixtralVisionModel(PixtralVisionConfig(**VISION))), our_tower("hf")
    ours.load_weights(theirs.state_dict().items())
    images = pixels(GRIDS)
    expected = [
        theirs(image[None], image_sizes=[image.shape[1:]]).last_hidden_state[0] for image in images
    ]
    assert_close(ours(images), expected, **CLOSE)


def test_a_changed_internal_is_named():
    tower = stock_tower("mistral")
    del tower.transformer.layers[1].attention.qkv_proj
    with pytest.raises(UnsupportedError, match=r"Attention\.qkv_proj, which vLLM 0\.\d+"):
        replace_tower(tower)


@forms
def test_padded_images_on_hpu_give_the_unpadded_result(form):
    tower, images = our_tower(form), pixels(GRIDS)
    expected = tower(images)  # Also builds the RoPE table, in float64 on the host.
    with gaudi.standin() as kernels, gaudi.guard():
        result = tower(images)
    assert [call[2] for call in kernels.calls] == [128] * 9 + [256] * 3
    assert_close(result, expected, **CLOSE)


def compile_blocks(tower, backend):
    """As vllm-gaudi does, but any graph break is an error."""
    torch.compiler.reset()
    for index, block in enumerate(layers := tower.transformer.layers):
        layers[index] = torch.compile(block, backend=backend, dynamic=False, fullgraph=True)


@forms
def test_hpu_blocks_compile_without_a_break(form):
    tower, images = our_tower(form), pixels(GRIDS)
    expected = tower(images)
    with gaudi.standin():
        compile_blocks(tower, "aot_eager")
        assert_close(tower(images), expected, **CLOSE)


@pytest.mark.thorough
def test_a_thousand_requests_compile_nothing_after_warm_up():
    graphs = []

    def counting_backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: [next(x for x in args if x.ndim == 3)]  # Skips the arithmetic.

    sizes = {
        "image_size": 110,
        "patch_size": 1,
        "hidden_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 2,
    }
    tower, draw = our_tower("mistral", **sizes), random.Random(0)
    shapes = len(buckets_up_to(12100)) + len(buckets_up_to(LARGEST_BATCHED))
    with gaudi.standin(), torch.inference_mode():
        compile_blocks(tower, counting_backend)
        tower.warm_up(max_tokens=None)
        assert len(graphs) == shapes <= 48
        for _ in range(1000):
            tower(
                [
                    torch.zeros(3, draw.randint(1, 110), draw.randint(1, 110))
                    for _ in range(draw.randint(1, 8))
                ]
            )
    assert len(graphs) == shapes
