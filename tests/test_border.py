"""Outside `integration/` and `host/`, nothing reads a private name of vLLM or patches it.

Source does not say whose an object is. So where vLLM's objects can be, a private name may be read
only from `self`, and an untyped object may not be changed.
"""

import ast
from pathlib import Path

import pytest

import vllm_toy

SOURCE = Path(vllm_toy.__file__).parent
INSIDE = ("integration", "host")
# These are handed vLLM's objects. Any other file has to import vLLM to get one.
NEXT_TO_THE_BORDER = ("plugin", "shadow", "models", "demo")
FOREIGN = ("vllm", "vllm_gaudi")
OWN_ROOTS = ("self", "cls", "super()")
NAMED_TUPLE_METHODS = ("_asdict", "_replace", "_fields")
UNTYPED = ("Any", "EngineArgs", "VllmConfig", "Worker")


def is_private(name):
    is_dunder = name.startswith("__") and name.endswith("__")
    return name == "__dict__" or (name.startswith("_") and not is_dunder)


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def is_foreign(dotted):
    return dotted.partition(".")[0] in FOREIGN


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return ast.unparse(node)


def foreign_names(tree):
    """Names that stand for vLLM's modules and classes, or for parameters without a real type."""
    for node in ast.walk(tree):
        if isinstance(node, ast.arg) and node.annotation:
            if ast.unparse(node.annotation) in UNTYPED:
                yield node.arg
        elif isinstance(node, ast.ImportFrom) and is_foreign(node.module):
            yield from (alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.alias) and is_foreign(node.name):
            yield node.asname or node.name.partition(".")[0]


def crosses_by_attribute(node, foreign):
    if ast.unparse(node.value) in OWN_ROOTS or root_of(node) == "torch":
        return False
    if is_private(node.attr):
        return node.attr not in NAMED_TUPLE_METHODS
    if node.attr == "environment_variables":
        return True
    is_changed = not isinstance(node.ctx, ast.Load)
    return is_changed and (node.attr in ("__class__", "forward") or root_of(node) in foreign)


def crosses_by_call(node):
    function = ast.unparse(node.func)
    if function in ("getattr", "hasattr"):
        parts = [part.value for part in ast.walk(node.args[1]) if isinstance(part, ast.Constant)]
        return any(is_private(str(part)) for part in parts[:1])
    if function.startswith("vars("):
        return function.endswith((".update", ".setdefault", ".pop"))
    return function in ("setattr", "delattr") or function.endswith(".__setattr__")


def crossings(source, package):
    tree = ast.parse(source)
    imported = list(imports(tree))
    found = [name for name in imported if name.startswith("vllm_toy.integration.patching")]
    from_vllm = [name for name in imported if is_foreign(name)]
    found += [name for name in from_vllm if any(map(is_private, name.split(".")))]
    if package not in NEXT_TO_THE_BORDER and not from_vllm:
        return found
    foreign = set(foreign_names(tree))
    for node in ast.walk(tree):
        by_attribute = isinstance(node, ast.Attribute) and crosses_by_attribute(node, foreign)
        by_call = isinstance(node, ast.Call) and crosses_by_call(node)
        by_item = isinstance(node, ast.Subscript) and ast.unparse(node).startswith("vars(")
        if by_attribute or by_call or by_item:
            found.append(f"line {node.lineno}: {ast.unparse(node)}")
    return found


def test_nothing_crosses_the_border():
    found = {}
    for path in SOURCE.rglob("*.py"):
        relative = path.relative_to(SOURCE)
        if relative.parts[0] not in INSIDE:
            found[str(relative)] = crossings(path.read_text(), relative.parts[0])
    assert "shadow/session.py" in found
    assert not {name: lines for name, lines in found.items() if lines}


@pytest.mark.parametrize(
    ("package", "source"),
    [
        ("shadow", "layer._q_scale"),
        ("shadow", "self._module._q_scale"),
        ("shadow", "getattr(block, '_orig_mod', block)"),
        ("shadow", "hasattr(runner, f'_prepare_{what}')"),
        ("shadow", "setattr(worker, name, value)"),
        ("shadow", "def start(worker: Worker): worker.flush = None"),
        ("models", "block.__class__, x = Block, 1"),
        ("demo", "kernel.forward = other"),
        ("plugin", "vars(arguments).update(changes)"),
        ("plugin", "vars(arguments)[name] = value"),
        ("plugin", "envs.environment_variables.setdefault(name, read)"),
        ("cli", "from vllm import envs; envs.VLLM_PLUGINS = []"),
        ("cli", "from vllm.platforms import _current_platform"),
        ("cli", "from vllm_toy.integration import patching"),
        ("report", "from vllm_toy.integration.patching import wrap"),
    ],
)
def test_each_kind_of_crossing_is_seen(package, source):
    assert crossings(source, package)
