"""The wrong-output bugs of vLLM's ports, in the order in which they were found.

They are the merged fixes whose commit message has "accura", "wrong", "incorrect", "garbage",
"garbled", "gibberish" or "corrupt" in it, newest first, from 22 August 2026. In vllm-ascend only
the subject was searched. All of vllm-gaudi's are here. Each later port gave fixes until three could
be run. Crashes, speed, tests, documents and repeats of an earlier entry are left out.
"""

from scripts.benchmarks.public_bugs.case import Bug

_GAUDI = "https://github.com/vllm-project/vllm-gaudi/pull/"
_FORK = "https://github.com/HabanaAI/vllm-fork/pull/"
_ASCEND = "https://github.com/vllm-project/vllm-ascend/pull/"
_TPU = "https://github.com/vllm-project/tpu-inference/pull/"
_METAL = "https://github.com/vllm-project/vllm-metal/pull/"

_QUANTISED = "quantised weights"
_MAMBA = "Mamba hybrids"
_CONTEXT_PARALLEL = "context parallelism"

BUGS = (
    Bug(
        "gaudi-1737",
        _GAUDI + "1737",
        "After conversion to float8, experts are chosen from the hidden states.",
        _QUANTISED,
    ),
    # It has no case: vllm-gaudi 0.26 lacks this fix, and still answers rightly on the bed.
    Bug(
        "gaudi-1715",
        _GAUDI + "1715",
        "With contiguous paging, sliding layers decode from the wrong blocks.",
    ),
    Bug(
        "gaudi-1659", _GAUDI + "1659", "INT8 weights are loaded as if they were float8.", _QUANTISED
    ),
    Bug(
        "gaudi-1636",
        _GAUDI + "1636",
        "A tower keeps the RoPE table of a warm-up that ran no kernel.",
    ),
    Bug(
        "gaudi-1624",
        _GAUDI + "1624",
        "A Mamba hybrid gets the cache of a linear-attention model.",
        _MAMBA,
    ),
    Bug(
        "gaudi-1610",
        _GAUDI + "1610",
        "Experts of other ranks get no float8 scale of their own.",
        _QUANTISED,
    ),
    Bug(
        "gaudi-1546",
        _GAUDI + "1546",
        "A prefill reads the cache's first blocks in place of its own earlier ones.",
    ),
    Bug(
        "gaudi-1553",
        _GAUDI + "1553",
        "Decode buckets of a Mamba hybrid do not match its kernel's blocks.",
        _MAMBA,
    ),
    Bug(
        "gaudi-1431",
        _GAUDI + "1431",
        "A decode batch's padding overwrites one request's convolution state.",
    ),
    Bug("gaudi-1451", _GAUDI + "1451", "The experts' output is summed over the ranks twice."),
    Bug(
        "gaudi-1437", _GAUDI + "1437", "Interleaved M-RoPE takes its axes in consecutive sections."
    ),
    Bug(
        "gaudi-1377",
        _GAUDI + "1377",
        "A byte-level vocabulary is decoded as SentencePiece, which loses the spaces.",
    ),
    Bug(
        "gaudi-1327",
        _GAUDI + "1327",
        "A hybrid's prefill and decode address the cache with different block sizes.",
        _MAMBA,
    ),
    Bug(
        "gaudi-1229",
        _GAUDI + "1229",
        "Attention gets the first element of its cache in place of the cache.",
    ),
    Bug(
        "gaudi-1200",
        _GAUDI + "1200",
        "Beside a request with a grammar, all tokens of the others are masked.",
    ),
    Bug(
        "gaudi-1126",
        _GAUDI + "1126",
        "In a padded prefill batch, later requests' pictures land in the wrong rows.",
    ),
    Bug("gaudi-1009", _GAUDI + "1009", "Padding takes part in Mamba's cumulative sum.", _MAMBA),
    Bug("gaudi-831", _GAUDI + "831", "Qwen2.5-VL's tower ignores the mask of its windows."),
    Bug(
        "gaudi-664",
        _GAUDI + "664",
        "With drafts, a padding row's token goes to a request that has just joined.",
    ),
    Bug(
        "gaudi-524",
        _GAUDI + "524",
        "A preempted request resumes with each of its generated tokens doubled.",
    ),
    Bug(
        "gaudi-411",
        _GAUDI + "411",
        "A KV connector takes the flat cache's slots for blocks, and copies the wrong data.",
    ),
    Bug(
        "gaudi-393",
        _GAUDI + "393",
        "A prefill after a partly filled block sees one cache slot too many.",
    ),
    Bug(
        "fork-1865",
        _FORK + "1865",
        "The projector's output is overwritten by the next group of pictures.",
    ),
    Bug("fork-1635", _FORK + "1635", "In Gemma 3, a picture's tokens see those of later pictures."),
    Bug(
        "fork-1500",
        _FORK + "1500",
        "Float8 weights lose precision as they are dequantised.",
        _QUANTISED,
    ),
    Bug(
        "fork-1176",
        _FORK + "1176",
        "The decoder of Llama 3.2 Vision is not causal.",
        "encoder-decoder models",
    ),
    Bug(
        "fork-1047",
        _FORK + "1047",
        "In a merged prefill, an embedder gets a causal mask.",
        "embedders",
    ),
    Bug("fork-503", _FORK + "503", "Decode leaves out ALiBi."),
    Bug(
        "ascend-12359",
        _ASCEND + "12359",
        "Heads from several prefill ranks are reordered before all have arrived.",
        "prefill and decode engines of unequal tensor-parallel size",
    ),
    Bug(
        "ascend-13498",
        _ASCEND + "13498",
        "Mamba's state overwrites the hidden states that share its buffer.",
        _MAMBA,
    ),
    Bug(
        "ascend-13538",
        _ASCEND + "13538",
        "Qwen3-VL's residual is gathered where it should be split.",
        "sequence parallelism",
    ),
    Bug(
        "ascend-11918",
        _ASCEND + "11918",
        "Under async scheduling, slots are computed as if no draft had been rejected.",
    ),
    Bug(
        "ascend-11508",
        _ASCEND + "11508",
        "A later chunk counts the state of linear attention twice.",
        _CONTEXT_PARALLEL,
    ),
    Bug(
        "ascend-11408",
        _ASCEND + "11408",
        "A full graph's padding advances the states of linear attention.",
        "linear attention with drafts in full graphs",
    ),
    Bug(
        "ascend-11391",
        _ASCEND + "11391",
        "The router's kernel overflows in a step of 2,048 tokens.",
    ),
    Bug(
        "ascend-11195",
        _ASCEND + "11195",
        "Linear attention miscounts the decodes of a split batch.",
        _CONTEXT_PARALLEL,
    ),
    Bug(
        "ascend-10557",
        _ASCEND + "10557",
        "A compiled model does not sum the experts' output over the ranks.",
    ),
    Bug(
        "tpu-3406",
        _TPU + "3406",
        "Gemma 4's layers that share a cache overwrite it with their own keys.",
    ),
    Bug(
        "tpu-3036",
        _TPU + "3036",
        "The kernel that sums the experts' outputs writes no row, at the sizes that it takes.",
    ),
    Bug(
        "tpu-2408",
        _TPU + "2408",
        "A new request starts from the linear-attention state that another left.",
    ),
    Bug(
        "metal-629",
        _METAL + "629",
        "A random draw of exactly zero makes the sampler pick any token.",
    ),
    Bug(
        "metal-573",
        _METAL + "573",
        "A quantised text model runs with M-RoPE positions that were never set.",
        _QUANTISED,
    ),
    Bug(
        "metal-348",
        _METAL + "348",
        "The sampler ignores allowed tokens and bad words.",
    ),
    Bug(
        "metal-292",
        _METAL + "292",
        "Gemma 4's full layers are read with the sliding layers' number of KV heads.",
    ),
)

# Neither the message nor the change says what was computed.
SKIPPED = (
    *(_GAUDI + number for number in ("1600", "1303", "1235", "1140", "1018", "970", "436")),
    _FORK + "1453",
    _TPU + "2766",
)
