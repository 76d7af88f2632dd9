"""Which of the towers that `integration/towers/` knows have a replacement."""

import pkgutil

from vllm_toy.integration import towers
from vllm_toy.models.tower import Tower

# By family: the function that turns a tower into ours. Its module imports vLLM's model, which
# other models need not pay for.
REPLACEMENTS = {"Pixtral": "vllm_toy.models.pixtral:replace_tower"}


def replace(tower: towers.Tower) -> Tower:
    replace_tower = pkgutil.resolve_name(REPLACEMENTS[tower.family])
    return replace_tower(tower.module)
