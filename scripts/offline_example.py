"""Generate offline with every attention call checked, then look at one head's weights."""

import sys
import tempfile

import vllm_toy

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(folder: str) -> None:
    vllm_toy.enable(shadow=folder, shadow_budget="all", shadow_tensors="*.layers.1.*")
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, max_model_len=256)
    (output,) = llm.generate(
        "The capital of France is", SamplingParams(temperature=0, max_tokens=4)
    )
    print("Answer:", output.outputs[0].text)

    trace = vllm_toy.load_trace(folder)
    print("Verdicts:", *{finding.verdict for finding in trace.findings})
    prefill = next(record for record in trace if record.tensors and record.stage == "attention")
    print(
        "The last prompt token attends:",
        trace.attention_weights(prefill, head=0)[-1].numpy().round(2),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
