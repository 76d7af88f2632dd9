"""Turns a transformers configuration, old or new, into the keywords of a `RopeSpec`.

A setting of RoPE that is not understood is refused by name: ignoring it would give a false verdict.
"""

import math
from collections.abc import Mapping, Sequence

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import count, integer, positive_real, real
from vllm_toy.oracle.rope.spec import as_scaling
from vllm_toy.reference.quirks import family_of, quirks_of

Fields = Mapping[str, object]

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_THETAS = ("rope_theta", "rotary_emb_base")
_SHARES = ("partial_rotary_factor", "rotary_pct", "rope_pct")
_INTERLEAVED = ("rope_interleave", "rope_interleaved")
_KNOWN_FIELDS = {
    *_THETAS,
    *_SHARES,
    *_INTERLEAVED,
    *("rope_parameters", "rope_scaling", "rotary_dim", "qk_rope_head_dim", "qk_nope_head_dim"),
    *("rope_local_base_freq", "layer_rope_theta", "no_rope_layers", "no_rope_layer_interval"),
}
_KNOWN_PARAMETERS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor"),
    *("original_max_position_embeddings", "max_position_embeddings", "alpha"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("short_mscale", "long_mscale", "beta_fast", "beta_slow", "truncate", "mscale"),
    *("mscale_all_dim", "apply_yarn_scaling", "mrope_section", "mrope_interleaved"),
    *("finetuned", "llama_4_scaling_beta"),  # Neither changes the rotation.
}
_OLD_TYPES = {"su": "longrope", "mrope": "default"}
_NO_ROPE = "the config gives this layer no RoPE"


def text_fields(config: object) -> Fields:
    """The fields of the text model that are not None. `config` is an object or a dict."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    elif not isinstance(config, Mapping) and hasattr(config, "__dict__"):
        config = vars(config)
    if not isinstance(config, Mapping):
        kind = type(config).__name__
        raise InputError(f"config must be a transformers configuration or a dict, not a {kind}")
    fields = _stated(config)
    nested = _first(fields, _NESTED)
    return fields if nested is None else text_fields(nested)


def states_rope(fields: Fields) -> bool:
    """Whether any field of the configuration is about RoPE."""
    return any(_is_about_rope(name) for name in fields)


def head_size_in(fields: Fields) -> int | None:
    """The head size that a configuration states. For MLA, that of the rotated part."""
    stated = _first(fields, ("qk_rope_head_dim", "head_dim"))
    if stated is not None:
        return count("head_dim", stated)
    if "hidden_size" in fields and "num_attention_heads" in fields:
        num_heads = count("num_attention_heads", fields["num_attention_heads"])
        return count("hidden_size", fields["hidden_size"]) // num_heads
    return None


def keywords_in(fields: Fields, layer: int | str | None, head_size: int) -> dict[str, object]:
    """The keywords of a `RopeSpec` for `layer`, which is an index or a layer type."""
    if not states_rope(fields):
        raise InputError("the config says nothing of RoPE")
    model_type = fields.get("model_type")
    quirks = quirks_of(model_type)
    if quirks.has_own_rope:
        raise InputError(f"the RoPE of {family_of(model_type)} has a formula of its own")

    parameters = _parameters(fields, layer)

    share = positive_real("partial_rotary_factor", _first(parameters, _SHARES, 1.0))
    width = integer("rotary_dim", fields.get("rotary_dim", int(head_size * share)), minimum=2)
    keywords = {
        "theta": positive_real("rope_theta", _first(parameters, _THETAS, 10000.0)),
        "rotary_dim": width,
        "interleaved": _first(fields, _INTERLEAVED) or quirks.rope_pairing == "adjacent",
        "mrope_section": parameters.get("mrope_section"),
        "mrope_interleaved": parameters.get("mrope_interleaved", quirks.interleaves_mrope),
    }
    keywords |= _scaling(parameters, width)
    _refuse_unknown(fields, parameters)  # Last, since an unknown scaling is the better message.
    return keywords


def _stated(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: x for name, x in fields.items() if x is not None}


def _first(fields: Fields, names: Sequence[str], otherwise: object = None) -> object:
    return next((fields[name] for name in names if name in fields), otherwise)


def _is_about_rope(name: object) -> bool:
    if name == "ignore_keys_at_rope_validation":  # transformers' own bookkeeping.
        return False
    words = str(name).split("_")
    return any(word in words for word in ("rope", "mrope", "xdrope", "rotary"))


def _refuse_unknown(fields: Fields, parameters: Fields) -> None:
    unknown = [name for name in fields if _is_about_rope(name) and name not in _KNOWN_FIELDS]
    unknown += [name for name in parameters if name not in {*_KNOWN_PARAMETERS, *_THETAS, *_SHARES}]
    if unknown:
        raise InputError(f"the config's {', '.join(map(str, unknown))} is not understood")


def _parameters(fields: Fields, layer: int | str | None) -> Fields:
    """One layer's `rope_parameters`, with what older configurations keep beside them."""
    own = _first(fields, ("rope_parameters", "rope_scaling"), {})
    if not isinstance(own, Mapping):
        raise InputError(f"the config's rope_parameters must be a dict, not {own!r}")
    if any(isinstance(x, Mapping) for x in own.values()):
        own = _of_layer_type(own, fields, layer)
    elif "rope_local_base_freq" in fields:  # Gemma 3, before transformers 5.
        local = {"rope_theta": fields["rope_local_base_freq"]}
        own = _of_layer_type({"full_attention": own, "sliding_attention": local}, fields, layer)

    inherited = (*_THETAS, *_SHARES, "max_position_embeddings")
    parameters = {name: fields[name] for name in inherited if name in fields} | _stated(own)
    if "original_max_position_embeddings" in fields:  # As in Phi-3, where it has the last word.
        parameters["original_max_position_embeddings"] = fields["original_max_position_embeddings"]
    if "layer_rope_theta" in fields:
        parameters["rope_theta"] = _of_layer(fields, "layer_rope_theta", layer)
    is_listed_without = isinstance(layer, int) and fields.get("no_rope_layers")
    if is_listed_without and not _of_layer(fields, "no_rope_layers", layer):
        raise InputError(_NO_ROPE)
    if parameters.get("rope_theta") == 0:
        raise InputError(_NO_ROPE)
    return parameters


def _of_layer(fields: Fields, name: str, layer: int | str | None) -> object:
    """One layer's entry in the list called `name`."""
    entries = fields.get(name)
    if not isinstance(entries, list | tuple) or not entries:
        raise InputError(f"the config has no list of {name}")
    if all(entry == entries[0] for entry in entries):
        return entries[0]
    if not isinstance(layer, int) or not 0 <= layer < len(entries):
        raise InputError(f"the config's {name} differ: give layer, from 0 to {len(entries) - 1}")
    return entries[layer]


def _of_layer_type(by_type: Fields, fields: Fields, layer: int | str | None) -> Fields:
    if isinstance(layer, int):
        layer = str(_of_layer(fields, "layer_types", layer))
    if layer is None:  # No choice is needed if all the types that occur agree.
        listed = fields.get("layer_types")
        occurring = [name for name in by_type if not isinstance(listed, list) or name in listed]
        if all(by_type[name] == by_type[occurring[0]] for name in occurring):
            layer = next(iter(occurring), None)
    if layer is None or layer not in by_type:
        types = " or ".join(map(repr, by_type))
        raise InputError(f"the config's RoPE depends on the layer: give layer, an index or {types}")
    parameters = by_type[layer]
    if not isinstance(parameters, Mapping):
        raise InputError(_NO_ROPE)
    return parameters


def _needed(parameters: Fields, *names: str) -> object:
    value = _first(parameters, names)
    if value is None:
        raise InputError(f"the config's RoPE scaling lacks {names[0]}")
    return value


def _number(parameters: Fields, *names: str) -> float:
    return positive_real(names[0], _needed(parameters, *names))


def _scaling(parameters: Fields, width: int) -> dict[str, object]:
    stated = str(_first(parameters, ("rope_type", "type"), "default"))
    kind = _OLD_TYPES.get(stated, stated)
    if kind == "default":
        return {}
    kind = as_scaling("rope_type", kind)
    if kind == "linear":
        return {"scaling": kind, "factor": _number(parameters, "factor")}
    if kind == "dynamic":
        return _dynamic(parameters, width)
    original = _number(parameters, "original_max_position_embeddings", "max_position_embeddings")
    if "factor" in parameters:
        factor = _number(parameters, "factor")
    else:
        factor = _number(parameters, "max_position_embeddings") / original
    keywords = {"scaling": kind, "factor": factor, "original_length": int(original)}
    if kind == "llama3":
        return keywords | {
            "slow_turns": _number(parameters, "low_freq_factor"),
            "fast_turns": _number(parameters, "high_freq_factor"),
        }
    if kind == "yarn":
        return keywords | _yarn(parameters, factor)
    return keywords | _longrope(parameters, factor, original)


def _dynamic(parameters: Fields, width: int) -> dict[str, object]:
    if "alpha" in parameters:  # Hunyuan's: one larger theta for all lengths.
        growth = _number(parameters, "alpha") ** (width / max(1, width - 2))
        return {"theta": _number(parameters, *_THETAS) * growth}
    return {
        "scaling": "dynamic",
        "factor": _number(parameters, "factor"),
        "original_length": _needed(parameters, "max_position_embeddings"),
    }


def _yarn(parameters: Fields, factor: float) -> dict[str, object]:
    def growth(name: str | None = None) -> float:
        weight = 1.0 if name is None else real(name, parameters[name])
        return 1 + 0.1 * weight * math.log(max(1, factor))

    if parameters.get("apply_yarn_scaling") is False:
        usual = 1.0
    elif parameters.get("mscale") and parameters.get("mscale_all_dim"):
        usual = growth("mscale") / growth("mscale_all_dim")
    else:
        usual = growth()
    return {
        "attention_factor": parameters.get("attention_factor", usual),
        "slow_turns": parameters.get("beta_slow") or None,
        "fast_turns": parameters.get("beta_fast") or None,
        "truncate": parameters.get("truncate"),
    }


def _longrope(parameters: Fields, factor: float, original: float) -> dict[str, object]:
    usual = math.sqrt(1 + math.log(max(1, factor), max(2, original)))
    return {
        "short_factor": _needed(parameters, "short_factor"),
        "long_factor": _needed(parameters, "long_factor"),
        "attention_factor": _first(parameters, ("short_mscale", "attention_factor"), usual),
        "long_attention_factor": parameters.get("long_mscale"),
    }
