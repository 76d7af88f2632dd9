"""Every fit, and when it is worth making."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.fits.alibi import fit_alibi
from vllm_toy.oracle.attention.diagnosis.fits.sample import FitSample
from vllm_toy.oracle.attention.diagnosis.fits.scale import fit_gain, fit_kv_scales, fit_scale
from vllm_toy.oracle.attention.diagnosis.fits.seen_keys import fit_seen_runs, fit_weighted_run
from vllm_toy.oracle.attention.diagnosis.fits.sinks import fit_empty_slots, fit_sinks
from vllm_toy.oracle.attention.diagnosis.fits.splits import (
    fit_any_merge,
    fit_known_merge,
    fit_split_merge,
)
from vllm_toy.oracle.attention.diagnosis.fits.storage import fit_blocks, fit_extent

_OTHER_KEYS = (
    "mask_dropped",
    "mask_inverted",
    "causal_dropped",
    "causal_spurious",
    "causal_misaligned",
    "window_dropped",
    "window_off_by_one",
    "kv_history",
    "wrong_keys",
)


class Fitter(NamedTuple):
    faults: Callable[[FitSample], Iterator[Fault]]
    # Causes that are special cases of this fit. Once one matches, the fit only restates it.
    restates: tuple[str, ...] = ()
    is_search: bool = False  # Over all keys, which is slow.


FITS = (
    Fitter(fit_kv_scales, restates=("kv_scale",)),
    Fitter(fit_scale),
    Fitter(fit_sinks, restates=("sinks_dropped",)),
    Fitter(fit_alibi, restates=("alibi_dropped",)),
    Fitter(fit_extent, restates=("kv_history", "wrong_keys"), is_search=True),
    Fitter(fit_blocks, restates=_OTHER_KEYS, is_search=True),
    Fitter(fit_empty_slots, restates=_OTHER_KEYS),
    Fitter(fit_seen_runs, restates=_OTHER_KEYS, is_search=True),
    Fitter(fit_weighted_run, restates=_OTHER_KEYS, is_search=True),
    Fitter(fit_split_merge, restates=_OTHER_KEYS, is_search=True),
    Fitter(fit_gain, restates=("kv_scale", "sinks_dropped", "sinks_wrong", "wrong_keys")),
)
# In a few cells, these can give the same output as some run of keys.
ALTERNATIVES_TO_A_RUN = (Fitter(fit_scale), Fitter(fit_known_merge, is_search=True))
# These mimic many simpler faults, so they are tried only if nothing else matches anywhere.
LAST_RESORTS = (Fitter(fit_any_merge, is_search=True),)
