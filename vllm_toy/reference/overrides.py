"""What an engine's flags change in a checkpoint's configuration."""

import copy
from collections.abc import Mapping

from transformers import PreTrainedConfig

_ROPE_NAMES = ("rope_scaling", "rope_parameters")  # The first is transformers 4's.


def rope_parameters_of(config: object) -> dict:
    """The configuration's own dictionary, or an empty one if it has none."""
    return getattr(config, "rope_parameters", None) or {}


def apply_overrides(
    config: PreTrainedConfig, overrides: Mapping[str, object], merges: bool = False
) -> None:
    """As `--hf-overrides`: a dictionary replaces its namesake, but merges into it when nested."""
    rope_before = dict(rope_parameters_of(config))
    for name, value in copy.deepcopy(dict(overrides)).items():
        attribute = "rope_parameters" if name in _ROPE_NAMES and rope_before else name
        present = getattr(config, attribute, None)
        if isinstance(present, PreTrainedConfig) and isinstance(value, Mapping):
            apply_overrides(present, value, merges=True)
        elif merges and isinstance(present, dict) and isinstance(value, Mapping):
            _merge(present, value)
        else:
            setattr(config, attribute, value)
    if "rope_theta" in rope_before and overrides.keys() & {"rope_theta", *_ROPE_NAMES}:
        # Users give theta and the scaling apart, as checkpoints did before transformers 5.
        rope = {"rope_theta": rope_before["rope_theta"], **(config.rope_parameters or {})}
        if "rope_theta" in overrides:
            rope["rope_theta"] = overrides["rope_theta"]
        config.rope_parameters = rope
        config.standardize_rope_params()


def _merge(present: dict, changes: Mapping[str, object]) -> None:
    for name, value in changes.items():
        if isinstance(present.get(name), dict) and isinstance(value, Mapping):
            _merge(present[name], value)
        else:
            present[name] = value


def fix_longrope(config: PreTrainedConfig, max_model_len: int | None) -> None:
    """A cache cannot follow a change of factors, so an engine that may need the long ones
    uses them from the first token on."""
    rope = rope_parameters_of(config)
    if rope.get("rope_type") != "longrope" or max_model_len is None:
        return
    if max_model_len > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]
