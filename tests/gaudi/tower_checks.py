"""A program for the bed: our towers and vllm-gaudi's, without an engine. It prints JSON."""

import json
import random
import tempfile
from pathlib import Path

import torch
from habana_frameworks.bed import counters
from vllm.config import get_current_vllm_config

from tests.gaudi.modules import gaudi_context, gaudis_tower, run_tower
from tests.support.modules import replaced
from tests.support.shadows import shadow_context
from vllm_toy import load_trace
from vllm_toy.integration.requests import Crop, EncoderInput
from vllm_toy.models.base import joined
from vllm_toy.shadow.discovery import Discovery
from vllm_toy.shadow.encoder import plan_encoders

GRIDS = [(10, 22), (14, 4), (14, 4), (2, 6), (10, 12)]
MAX_SIDE = 16  # In patches.
_NARROW = {"hidden_size": 32, "intermediate_size": 32}
SMALL = {
    "pixtral": _NARROW | {"num_hidden_layers": 1, "image_size": 14 * MAX_SIDE},
    "qwen2_5": _NARROW | {"depth": 2, "patch_size": 2, "window_size": 16},
    "qwen3": _NARROW | {"depth": 1, "patch_size": 2, "deepstack_visual_indexes": [0]},
    "idefics": _NARROW | {"num_hidden_layers": 1},
}


def features(model, grids):
    torch.manual_seed(0)
    output = run_tower(model, grids)
    return (joined(output) if isinstance(output, tuple) else output).cpu().float()


def difference(kind):
    """Between our features and vllm-gaudi's, relative to theirs."""
    grids = [(12, 12)] * 5 if kind == "idefics" else GRIDS
    theirs = features(gaudis_tower(kind), grids)
    ours = features(replaced(gaudis_tower(kind)), grids)
    return float((ours - theirs).norm() / theirs.norm())


def costs(kind):
    """By the device's own counters, after warm-up: 300 random images, in requests of 1 to 5."""
    model = replaced(gaudis_tower(kind, **SMALL[kind]))
    draw = random.Random(0)

    def side():
        return 12 if kind == "idefics" else 2 * draw.randint(1, MAX_SIDE // 2)

    counters.reset()
    model.tower.warm_up(lambda: MAX_SIDE**2 // 4)
    warmed = counters.shapes()
    reads = counters.reads()
    for count in [1, 2, 3, 4, 5] * 20:
        run_tower(model, [(side(), side()) for _ in range(count)])
    new = {op: count - warmed.get(op, 0) for op, count in counters.shapes().items()}
    return {"new": {op: n for op, n in new.items() if n}, "reads": counters.reads() - reads}


def verdicts(**changes):
    """Of shadow mode on vllm-gaudi's own Qwen2.5-VL, once `changes` are made to its tower."""
    model = gaudis_tower("qwen2_5")
    vars(model.tower).update(changes)
    discovery = Discovery()
    discovery.add_encoders(model, get_current_vllm_config())
    with tempfile.TemporaryDirectory() as folder:
        context = shadow_context(Path(folder), discovery.layers)
        discovery.install(context)
        images = [EncoderInput(name, [Crop(name, None)]) for name in "ab"]
        plan_encoders(discovery.encoders, images, context.budget)
        run_tower(model, GRIDS[:2])
        context.checker.flush(60)
        return [[x.layer, x.stage, x.request, x.finding.verdict] for x in load_trace(folder)]


if __name__ == "__main__":
    with gaudi_context(), torch.no_grad():
        results = {
            "difference": {kind: difference(kind) for kind in SMALL},
            "costs": {kind: costs(kind) for kind in SMALL},
            "sound": verdicts(),
            "windows ignored": verdicts(fullatt_block_indexes=[1, 2]),
        }
    print(json.dumps(results))
