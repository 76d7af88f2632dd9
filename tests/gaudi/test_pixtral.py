"""`vllm serve` with our Pixtral, against vllm-gaudi on its own."""

import functools
import shutil

import pytest

from tests.gaudi import bed
from tests.support.engines import ROOT
from tests.support.inputs import messages, noise_images
from tests.support.traces import toy_json
from vllm_toy.ops.hpu import buckets_up_to

TOWERS = {"pixtral": "vision_encoder", "mistral3": "vision_tower"}
FLAGS = {"pixtral": [], "mistral3": ["--chat-template", bed.CHAT_TEMPLATE]}
GAUDIS_MODELS = "03.hpu_custom_models"
# Both sides round to bfloat16, in different places.
TOLERANCE = 0.08


def logprobs(server, seed):
    """Of the likeliest first tokens, after three unequal images."""
    answer = server.chat(
        messages(noise_images(seed)),
        max_tokens=2,
        logprobs=True,
        top_logprobs=20,
        return_tokens_as_token_ids=True,
    )
    first = answer["choices"][0]["logprobs"]["content"][0]
    return {entry["token"]: entry["logprob"] for entry in first["top_logprobs"]}


def distance(ours, theirs):
    """The mean difference. A token missing from one list is at most as likely as its last."""
    differences = [
        abs(ours.get(token, min(ours.values())) - theirs.get(token, min(theirs.values())))
        for token in ours | theirs
    ]
    return sum(differences) / len(differences)


@pytest.fixture(scope="module")
def stock(pixtrals, tmp_path_factory):
    """By family, the logprobs for two sets of images without the plugin."""

    @functools.cache
    def run(family):
        log = tmp_path_factory.mktemp("stock") / "log"
        with bed.serving(pixtrals[family], log, "--enforce-eager", *FLAGS[family]) as server:
            assert server.rpc("classes", TOWERS[family])[0][0] not in ("MistralTower", "HFTower")
            return [logprobs(server, seed) for seed in range(2)]

    return run


@pytest.fixture(
    scope="module", params=["pixtral", pytest.param("mistral3", marks=pytest.mark.thorough)]
)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def ours(family, stock, pixtrals, tmp_path_factory):
    stock(family)  # First, so that only one engine works at a time.
    folder = tmp_path_factory.mktemp("ours")
    with bed.shadowed(pixtrals[family], folder, *FLAGS[family]) as running:
        yield running


def test_logprobs_agree_with_the_run_without_the_plugin(ours, family, stock):
    assert distance(logprobs(ours.server, 0), stock(family)[0]) < TOLERANCE
    _, report = toy_json("report", ours.trace)
    assert report["errors"] == 0


def test_the_log_names_the_hpu_back_end(ours):
    assert "with its HPU back end" in ours.server.log


def test_every_layer_is_checked_and_sound(ours):
    with ours.recording() as records:
        logprobs(ours.server, 2)
    vision = [record for record in records if record.kind == "vision"]
    # Three layers and three images, each with a check of RoPE and one of attention.
    assert [record.finding.verdict for record in vision] == ["rounding"] * 18
    decoder = {(record.layer, record.phase) for record in records if record.kind == "decoder"}
    assert len(decoder) == 2 * len(("prefill", "decode"))
    assert not bed.bugs(records)


def test_a_broken_vision_layer_fails_that_comparison_and_is_blamed(ours, family, stock):
    layer = f"{TOWERS[family]}.transformer.layers.1.attention"
    with ours.recording("vision_pairing", layer) as records:
        broken = logprobs(ours.server, 1)
    assert distance(broken, stock(family)[1]) > TOLERANCE
    assert bed.bugs(records) == {layer: {"rope_pairing"}}


def test_our_tower_wins_when_vllm_gaudi_loads_first(ours, family):
    (order,) = ours.server.rpc("plugin_order")
    assert order.index(GAUDIS_MODELS) < order.index("vllm_toy")
    tower = {"pixtral": "MistralTower", "mistral3": "HFTower"}[family]
    (classes,) = ours.server.rpc("classes", TOWERS[family], f"{TOWERS[family]}.ln_pre")
    assert classes == [tower, "HPURMSNorm"]


@pytest.fixture(scope="module")
def compiled(stock, pixtrals, tmp_path_factory):
    """Without shadow mode: compiled, warmed up, and with our plugin loading first."""
    stock("pixtral")
    folder = tmp_path_factory.mktemp("compiled")
    # Plugins load in the order in which their metadata lies on the path.
    (metadata,) = ROOT.glob(".venv-0.26/lib/*/site-packages/vllm_toy-*.dist-info")
    shutil.copytree(metadata, folder / metadata.name)
    flags = ["--plugin", "vllm_toy", "--max-model-len", 384, "--max-num-seqs", 1]
    variables = {"VLLM_SKIP_WARMUP": "false", "PYTHONPATH": f"{folder}:{ROOT}"}
    with bed.serving(pixtrals["pixtral"], folder / "log", *flags, **variables) as server:
        yield server


def block_graphs(server):
    """The graphs that hold any part of a vision block, known by its children's names."""
    (graphs,) = server.rpc("graphs")
    parts = ("attention_norm", "ffn_norm", "feed_forward")
    return [graph for graph in graphs if any(part in graph["code"] for part in parts)]


def padded_lengths(graphs):
    """The hidden states, `[1, N, hidden]`, are a block's only input of rank 3."""
    recipes = [recipe for graph in graphs for recipe in graph["recipes"]]
    return sorted({shape[1] for recipe in recipes for shape in recipe if len(shape) == 3})


@pytest.fixture(scope="module")
def warmed(compiled):
    """The blocks' graphs before any request."""
    return block_graphs(compiled)


def test_compiled_blocks_agree_with_the_run_without_the_plugin(compiled, warmed, stock):
    assert distance(logprobs(compiled, 0), stock("pixtral")[0]) < TOLERANCE


def test_each_block_is_wrapped_and_traced_without_a_break(compiled):
    (wrapped,) = compiled.rpc("compiled_modules")
    assert {f"vision_encoder.transformer.layers.{index}" for index in range(3)} <= set(wrapped)
    graphs = block_graphs(compiled)
    assert graphs
    for graph in graphs:
        for part in ("attention_norm", "fused_sdpa", "feed_forward"):
            assert part in graph["code"]


def test_warm_up_compiles_every_bucket_and_requests_compile_no_block(compiled, warmed):
    assert "Warming up Pixtral's buckets" in compiled.log
    assert padded_lengths(warmed) == buckets_up_to(4096)
    before = block_graphs(compiled)
    compiled.chat(messages(noise_images(3, sizes=[(320, 208), (48, 80)])))
    after = block_graphs(compiled)
    assert [graph["recipes"] for graph in after] == [graph["recipes"] for graph in warmed]
    runs = sum(graph["runs"] for graph in after) - sum(graph["runs"] for graph in before)
    assert runs == 2 * 3  # Images times layers.


def test_our_tower_wins_when_it_loads_first_and_vllm_gaudi_keeps_the_rest(compiled):
    (order,) = compiled.rpc("plugin_order")
    assert order.index("vllm_toy") < order.index(GAUDIS_MODELS)
    (classes,) = compiled.rpc("classes", "", "vision_encoder", "vision_encoder.ln_pre")
    assert classes == ["HPUPixtralForConditionalGeneration", "MistralTower", "HPURMSNorm"]
