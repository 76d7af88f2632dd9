import pytest
import torch
import transformers as tf

from tests.support.checkpoints import BERT, GPT2, SMOLLM, VIT, write_pixtral_hf
from tests.support.inputs import PROMPTS, noise_images
from tests.support.traces import toy, toy_json
from tests.workbench.models import llama
from vllm_toy import ToyModel, load_trace
from vllm_toy.demo.inputs import house


@pytest.fixture
def picture(tmp_path):
    house().save(path := tmp_path / "house.png")
    return path


@pytest.mark.parametrize(
    ("model", "layers", "attention"),
    [(GPT2, 12, "eager"), (SMOLLM, 30, "sdpa"), (BERT, 12, "sdpa"), (VIT, 12, "eager")],
)
def test_inspect_raises_no_alarm_on_a_trained_model(model, layers, attention, picture, tmp_path):
    given = ["--image", picture] if model == VIT else ["--prompt", PROMPTS[1]]
    code, report = toy_json(
        "inspect",
        model,
        *given,
        "--dtype",
        "float32",
        "--attn-implementation",
        attention,
        "--save",
        tmp_path / "trace",
    )
    assert (code, report["verdict"], report["checks"]) == (0, "rounding", layers)
    assert not any(layer["health"] or layer["notes"] for layer in report["layers"])
    assert {layer["kind"] for layer in report["layers"]} == {
        "vision" if model == VIT else "decoder"
    }
    assert all(record.tensors and record.parity for record in load_trace(tmp_path / "trace"))


@pytest.mark.parametrize("name", [GPT2, BERT, VIT])
def test_trained_models_export(name):
    model = tf.AutoModel.from_pretrained(name)
    if name == VIT:
        inputs = tf.AutoProcessor.from_pretrained(name)(house(), return_tensors="pt")
    else:
        ids = tf.AutoTokenizer.from_pretrained(name)(
            [PROMPTS[1]] * 2, return_tensors="pt"
        ).input_ids
        inputs = (ids, (torch.arange(ids.shape[1]) < torch.tensor([[99], [20]])).long())
    nodes = ToyModel(model, inputs, keep=()).evaluation().nodes
    assert [(node.finding.verdict, node.origin, node.warnings) for node in nodes] == [
        ("rounding", None, ())
    ] * 12


@pytest.mark.parametrize(("name", "blocks", "kv_heads"), [(GPT2, 12, 12), (SMOLLM, 30, 3)])
def test_cached_decoding_equals_a_recomputation(name, blocks, kv_heads):
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = tf.AutoTokenizer.from_pretrained(name)(PROMPTS[0], return_tensors="pt").input_ids
    steps = list(ToyModel(model, (ids,), mode="hooks").generate(ids, 3))
    assert [step.token for step in steps] == model.generate(ids, max_new_tokens=3, do_sample=False)[
        0, 5:
    ].tolist()
    for length, step in enumerate(steps, 5):
        assert [x.shape for x in (*step.keys, *step.values)] == [
            (kv_heads, length, 64)
        ] * 2 * blocks
        assert (step.mismatch, step.evaluation.verdict) == (None, "rounding")
    assert torch.equal(steps[2].keys[1][:, :5], steps[0].keys[1])


def test_a_corrupt_cache_is_placed(monkeypatch):
    update = tf.DynamicCache.update

    def stale(cache, keys, values, layer, *args, **kwargs):
        return update(
            cache,
            keys,
            values * (0.9 if (layer, keys.shape[2]) == (1, 1) else 1),
            layer,
            *args,
            **kwargs,
        )

    monkeypatch.setattr(tf.DynamicCache, "update", stale)
    ids = torch.randint(20, 260, (1, 6))
    assert [step.mismatch for step in ToyModel(llama(), (ids,), mode="hooks").generate(ids, 2)] == [
        None,
        "the values of block 1",
    ]


@pytest.fixture(scope="module")
def pixtral(tmp_path_factory):
    write_pixtral_hf(folder := tmp_path_factory.mktemp("pixtral"), "mistral3")
    return folder


def test_inspect_takes_a_folder_and_several_pictures(pixtral, tmp_path):
    for index, image in enumerate(noise_images()):
        image.save(tmp_path / f"{index}.png")
    flags = [part for path in sorted(tmp_path.glob("*.png")) for part in ("--image", path)]
    code, report = toy_json(
        "inspect", pixtral, *flags, "--dtype", "bfloat16", "--save", tmp_path / "trace"
    )
    assert (code, [layer["kind"] for layer in report["layers"]]) == (
        0,
        ["vision"] * 3 + ["decoder"] * 2,
    )


def test_inspect_refuses_in_one_line(pixtral, picture, tmp_path):
    (remote := tmp_path / "remote").mkdir()
    (remote / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}'
    )
    (remote / "own.py").write_text("raise SystemExit('remote code ran')")
    for arguments, message in (
        ((remote,), "--trust-remote-code"),
        ((tmp_path / "missing",), "cannot load"),
        ((pixtral, "--device", "abacus"), "abacus"),
        ((pixtral, "--prompt", "x" * 3000), "must have 1 to 2048"),
        ((pixtral, "--prompt", "[IMG][IMG]", "--image", picture), "1 pictures"),
        ((GPT2, "--image", picture), "takes no pictures"),
    ):
        code, _, err = toy("inspect", *arguments)
        assert (code, err.count("\n"), message in err) == (2, 1, True), err
