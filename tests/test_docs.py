"""The docs' examples run, and their links lead somewhere."""

import pkgutil
import re
import shlex

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.oracle.paged import offsets, one_sequence, paged_call
from tests.support.manual import PAGES, ROOT, Example, assert_shows, blocks, examples, page
from vllm_toy import assert_attention_close
from vllm_toy.cli.arguments import parse
from vllm_toy.oracle.attention.spec import CHECK_KEYWORDS
from vllm_toy.oracle.causes import CAUSES
from vllm_toy.oracle.finding import HEALTH
from vllm_toy.settings import OPTIONS
from vllm_toy.trace.parts import RowSkip
from vllm_toy.trace.schema import Skip


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("kernels.md", blocks(page("kernels.md"), "text")[0]),
        ("workbench.md", "Your function: bug (mask_dropped"),
        ("traces.md", "decode bug"),
    ],
    ids=["kernels", "workbench", "traces"],
)
def test_python_examples_run(name, printed, capsys, monkeypatch, tmp_path):
    (tmp_path / "trace").symlink_to(ROOT / "tests/trace/version_1")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page(name), "python")), {})
    assert_shows(capsys.readouterr().out, printed)


def test_the_parity_example_runs(tmp_path):
    (example,) = examples("vision.md")
    example.check(tmp_path)


def test_the_reproduction_example_runs(tmp_path):
    (tmp_path / "trace").symlink_to(ROOT / "tests/trace/version_1")
    (script,) = [x for x in blocks(page("production.md"), "sh") if "reproduce" in x]
    for command in script.splitlines():
        Example(command, "").check(tmp_path)


def test_every_command_shown_has_flags_that_exist():
    text = "".join(block for path in PAGES for block in blocks(path.read_text(), "(?:sh|console)"))
    commands = re.findall(r"^(?:\$ )?vllm-toy (.*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        words = shlex.split(command, comments=True)
        assert parse(words).command == words[0]


def flash_call():
    q = torch.randn(1, 7, 4, 32).half()
    k, v = torch.randn(2, 1, 40, 2, 32).half()
    out = one_sequence(q[0], k[0], v[0], window=(15, 0))
    return {"q": q, "k": k, "v": v, "out": out[None]}


def mixed_call(query_lens=(3, 1)):
    """Paged, and the same keys packed."""
    call = paged_call(query_lens, [45, 17])
    return call.spec | {
        "q": call.query,
        "k": torch.cat(call.unpaged(call.key)),
        "v": torch.cat(call.unpaged(call.value)),
        "k_cache": call.key,
        "v_cache": call.value,
        "cu_seqlens_k": offsets([45, 17]),
        "seqused_k": call.cache_seqlens,
        "out": call.output(is_causal=True),
    }


def decode_call():
    call = mixed_call(query_lens=(1, 1))
    return call | {name: call[name][:, None] for name in ("q", "out")}


def flex_call():
    def score_mod(score, b, h, row, key):
        return score + 0.1 * (key - row)

    q, k, v = torch.randn(3, 1, 2, 40, 16)
    block_mask = create_block_mask(lambda b, h, row, key: row >= key, 1, 1, 40, 40, "cpu")
    out = flex_attention(q, k, v, score_mod, block_mask)
    return {"q": q, "k": k, "v": v, "out": out, "block_mask": block_mask, "score_mod": score_mod}


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("kernel", "make_call"),
    [
        ("flash_attn_func", flash_call),
        ("flash_attn_varlen_func", mixed_call),
        ("flash_attn_with_kvcache", decode_call),
        ("unified_attention", mixed_call),
        ("flex_attention", flex_call),
    ],
)
def test_one_line_tests_a_kernel(kernel, make_call):
    (line,) = re.findall(rf"`{kernel}` \| `(.*)` \|", page("kernels.md"))
    names = make_call() | {"assert_attention_close": assert_attention_close}
    exec(line, names)
    with pytest.raises(AssertionError, match="bug"):
        exec(line, names | {"out": 1.1 * names["out"]})


def test_links_lead_somewhere():
    for path in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
            target = path.parent / file if file else path
            assert target.exists(), (path.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ], (path.name, anchor)


def test_the_map_of_the_code_names_what_exists():
    text = page("code.md")
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", text)
    homes = (ROOT, ROOT / "vllm_toy", ROOT / "vllm_toy/oracle/attention")
    assert paths
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []
    for name in re.findall(r"`(vllm_toy\.[\w.]+)`", text):
        assert pkgutil.resolve_name(name)


def test_every_setting_cause_and_flag_is_documented():
    assert all(
        option.flag in page("settings.md") and option.variable in page("settings.md")
        for option in OPTIONS
    )
    names = {
        "findings.md": (*CAUSES, *HEALTH),
        "kernels.md": CHECK_KEYWORDS,
        "support.md": (*Skip, *RowSkip),
    }
    assert not [name for file in names for name in names[file] if f"`{name}`" not in page(file)]
