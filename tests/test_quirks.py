"""A fact about one model family is a row of the table of quirks, and stands nowhere else."""

import ast
import re
from pathlib import Path

import pytest

import vllm_toy
from vllm_toy.reference.quirks import Quirks, quirks_of

SOURCE = Path(vllm_toy.__file__).parent
# A tower is code for one family, which has to recognise that family.
TOWERS = SOURCE / "integration" / "towers"
TRANSFORMERS_TABLE = "CONFIG_MAPPING_NAMES"


def is_family(node):
    """Whether it names a model's family. A tower's `family` is our own name for the tower."""
    return bool(re.search(r"model_type|(?<!tower\.)family", ast.unparse(node)))


def is_fixed(node):
    """Whether it is a string, a constant of ours, or a collection with either."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_fixed, node.elts))
    if isinstance(node, ast.Name | ast.Attribute):
        name = ast.unparse(node).rpartition(".")[2]
        return name.isupper() and name != TRANSFORMERS_TABLE
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def operands(node):
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.Match):
        patterns = (x for case in node.cases for x in ast.walk(case.pattern))
        return [node.subject, *(x.value for x in patterns if isinstance(x, ast.MatchValue))]
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith"):
        return [node.func.value, *node.args]
    return []


def comparisons(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        sides = operands(node)
        if any(map(is_fixed, sides)) and any(is_family(x) and not is_fixed(x) for x in sides):
            found.append(f"line {node.lineno}: {ast.unparse(node)}")
    return found


def test_no_model_type_is_compared_with_a_name():
    paths = [path for path in SOURCE.rglob("*.py") if TOWERS not in path.parents]
    found = {str(path.relative_to(SOURCE)): comparisons(path.read_text()) for path in paths}
    assert "reference/checkpoint.py" in found
    assert not {name: lines for name, lines in found.items() if lines}


@pytest.mark.parametrize(
    "source",
    [
        "config.model_type == 'llama'",
        "'llama' != getattr(config, 'model_type', None)",
        "fields.get('model_type') in ('gemma3', 'gemma4')",
        "model_type not in _WIDER_WINDOWS",
        "self._family in families.OWN_FORMULA",
        "'qwen' in config.model_type",
        "config.model_type.startswith('qwen')",
        "match config.model_type:\n  case 'phi' | 'phi3': pass",
    ],
)
def test_each_kind_of_comparison_is_seen(source):
    assert comparisons(source)


def test_a_text_model_shares_its_familys_row_unless_it_has_its_own():
    assert quirks_of("qwen3_5_text").has_gated_delta_net
    assert quirks_of("gemma3").has_known_image_mask
    assert not quirks_of("gemma3_text").has_known_image_mask
    assert quirks_of("unheard_of") == quirks_of(None) == Quirks()
