"""A user's script on a trained model. It leaves a sound trace and a faulty one in a folder."""

import json
import shutil
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

import vllm_toy


def main(folder, model, faulty_layer, *prompts):
    folder = Path(folder)
    vllm_toy.enable(shadow=folder / "live", shadow_parity=True, shadow_graphs=False)
    llm = LLM(model, enable_prefix_caching=False, worker_extension_cls="tests.gaudi.probe.Probe")

    def record(name):
        outputs = llm.generate(list(prompts), SamplingParams(temperature=0, max_tokens=3))
        shutil.copytree(folder / "live", folder / name)
        next(folder.glob("live/*/records.jsonl")).unlink()
        return [output.outputs[0].text for output in outputs]

    (folder / "texts.json").write_text(json.dumps(record("sound")))
    llm.collective_rpc("plant", args=("scale", faulty_layer))
    record("faulty")


if __name__ == "__main__":
    main(*sys.argv[1:])
