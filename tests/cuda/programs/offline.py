"""A user's script, with every setting left at its default. It prints one line of JSON last."""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(sys.argv[1])
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=5)
    (output,) = llm.generate("Water boils at", params)
    likeliest = [
        {f"token_id:{token}": entry.logprob for token, entry in step.items()}
        for step in output.outputs[0].logprobs
    ]
    choice = {
        "prompt_token_ids": output.prompt_token_ids,
        "token_ids": output.outputs[0].token_ids,
        "logprobs": {"top_logprobs": likeliest},
    }
    llm.llm_engine.engine_core.shutdown()
    print(json.dumps(choice))
