"""transformers' own model as the device, which needs no engine and can be altered freely."""

import contextlib
import copy
import sys
from unittest import mock

import torch
import transformers as tf

from tests.support import checkpoints
from tests.support.inputs import random_tokens
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.live.judging import LiveJudge
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.layout import AttentionTensor, EngineModules
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import Formats, NoReference, Source
from vllm_toy.results.report import nothing_checked
from vllm_toy.verification.exchange import Answer, Request
from vllm_toy.verification.judging import Judging

_WITHOUT_HEAD_DIM = {name: x for name, x in checkpoints.TEXT.items() if name != "head_dim"}
_PHIMOE = _WITHOUT_HEAD_DIM | {"num_local_experts": 8, "attention_bias": True}
FAMILIES = checkpoints.DECODERS | {
    "phimoe": ("phimoe", _PHIMOE),
    "granite_experts": (
        "granitemoe_swa",
        _WITHOUT_HEAD_DIM
        | {
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "sliding_window": 24,
            "num_hidden_layers": 4,
        },
    ),
    "mellum": ("mellum", checkpoints.DECODERS["qwen3_moe"][1] | {"num_hidden_layers": 4}),
}


def write(folder, family, seed=0, change=lambda model: None, **overrides):
    model_type, settings = FAMILIES[family]
    config = tf.AutoConfig.for_model(model_type, **copy.deepcopy(settings | overrides))
    model = checkpoints.randomise(tf.AutoModelForCausalLM.from_config(config), seed)
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    if family == "phimoe":  # As the released checkpoints, and vLLM, spell it.
        model.config.architectures = ["PhiMoEForCausalLM"]
        model.config.save_pretrained(folder)
    checkpoints._byte_tokenizer().save_pretrained(folder)
    return folder


def load(folder, dtype=torch.bfloat16):
    return tf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    ).eval()


@torch.no_grad()
def answers_of(model, lengths=(60, 45, 30), scored=None, seed=0, change=lambda logits: logits):
    """Logprobs for random prompts, at their last `scored` positions or at all."""
    answers = []
    for length in lengths:
        prompt = tuple(random_tokens(length, seed=1000 * seed + length))
        logits = change(model(torch.tensor([prompt])).logits[0].float())
        values, ids = logits.log_softmax(dim=1).topk(20)
        positions = range(length - (scored or length), length)
        logprobs = {
            x: dict(zip(ids[x].tolist(), values[x].tolist(), strict=True)) for x in positions
        }
        request = Request(f"{length} tokens", prompt, 1, "")
        answers.append(Answer(request, prompt, (int(ids[-1, 0]),), logprobs))
    return answers


def judged(folder, answers, dtype="bfloat16", **formats):
    try:
        reference = ReferenceModel(Checkpoint(Source(str(folder))), Formats(dtype, **formats))
        return Judging(reference, "cpu", answers).outputs_only("only logprobs are given")
    except NoReference as error:
        return nothing_checked(str(folder), "cpu", dtype, str(error))


def garbage_in_every(step):
    def change(logits):
        rows = logits[step - 1 :: step]
        rows.copy_(torch.randn(rows.shape, generator=torch.Generator().manual_seed(0)) * rows.std())
        return logits

    return change


def _of_tokens(tokens):
    return {
        keys.TOKEN_IDS: torch.tensor(tokens),
        keys.POSITIONS: torch.arange(len(tokens)),
        keys.IS_DECODE: torch.zeros(len(tokens), dtype=torch.bool),
    }


@torch.no_grad()
def _sample_by_path(model, tokens):
    """As of a compiled model: only attention's tensors and the logits."""
    tensors = _of_tokens(tokens)
    scales = {}
    family = sys.modules[type(model).__module__]
    sound = family.eager_attention_forward

    def attend(module, query, key, value, *args, **options):
        output, weights = sound(module, query, key, value, *args, **options)
        held = {
            AttentionTensor.QUERY: query,
            AttentionTensor.KEY: key,
            AttentionTensor.VALUE: value,
        }
        for inner, x in (held | {AttentionTensor.ATTENDED: output.transpose(1, 2)}).items():
            tensors[keys.kernel_key(module.layer_idx, inner)] = x[0].transpose(0, 1)
        scales[module.layer_idx] = options["scaling"]
        return output, weights

    model.set_attn_implementation("eager")
    with mock.patch.object(family, "eager_attention_forward", attend):
        tensors[keys.LOGITS] = model(torch.tensor([tokens])).logits[0]
    tensors[keys.HAS_LOGITS] = torch.ones(len(tokens), dtype=torch.bool)
    return keys.Sample(tensors, [], scales)


@torch.no_grad()
def _sample(model, tokens):
    tensors = _of_tokens(tokens)
    called = []

    def tap(path):
        def note(module, args, output):
            called.append(path)
            tensors[keys.module_key(path, "input")] = args[0][0].clone()
            tensors[keys.module_key(path, "output")] = output[0].clone()

        return model.get_submodule(path).register_forward_hook(note)

    with contextlib.ExitStack() as taps:
        for path, _ in model.named_modules():
            if path.endswith(("layernorm", ".mlp", "model.norm")) and path.count(".") <= 3:
                taps.enter_context(tap(path))
        model(torch.tensor([tokens]))
    return keys.Sample(tensors, called, {})


def judged_live(folder, model, dtype="bfloat16", passes=3, by_path=False, **formats):
    """What shadow mode's judge makes of the norms and MLPs, in passes of 64 tokens."""
    take = _sample_by_path if by_path else _sample
    samples = [take(model, random_tokens(64, seed=seed)) for seed in range(passes)]
    called = samples[0].called
    norms = {path for path in called if path.endswith("norm")}
    reference = ReferenceModel(Checkpoint(Source(str(folder))), Formats(dtype, **formats))
    judge = LiveJudge(reference, EngineModules("model.layers", ["model.layers"], norms, called))
    return [judge.judge(sample) for sample in samples]


def live_failures(passes):
    failures = [failure for judged in passes for failure in judged.failures]
    return {(x.part.name, x.finding.verdict, x.finding.causes[0]) for x in failures}
