"""Faults of image masks and of MLA on the host, and a probe that plants them."""

import contextlib
import dataclasses
import functools

from tests.support import faults, probe

PROBE = f"{__name__}.Probe"

scale = faults.scale
lost_write = faults.lost_write
decoder_pairing = faults.decoder_pairing
window_dropped = faults.window_dropped


class Probe(probe.Probe):
    def plant(self, fault, module):
        planter = globals()[fault]
        self.planted.enter_context(planter(self.get_model().get_submodule(module)))


@faults._kernel
def images_causal(run, query, metadata, output):
    run(mm_prefix_range=None)


@faults._kernel
def images_one_short(run, query, metadata, output):
    """The last position of each image is taken for the first one after it."""
    ranges = metadata.mm_prefix_range
    run(mm_prefix_range={row: [(a, b - 1) for a, b in ranges[row]] for row in ranges})


def _latent_kernel(change):
    """`change(metadata)` gives what the absorbed kernel is told."""

    def plant(layer):
        def forward(sound, q, cache, metadata, module):
            return sound(q, cache, change(dataclasses.replace(metadata, plans={})), module)

        return faults._under(layer.impl, "forward_mqa", forward)

    return plant


@_latent_kernel
def latent_not_causal(metadata):
    everything = {row: [(0, length)] for row, length in enumerate(metadata.seq_lens.tolist())}
    metadata.mm_prefix_range = everything
    metadata.chunks = functools.partial(metadata.chunks, has_image_mask=True)
    return metadata


@_latent_kernel
def latent_window(metadata):
    """Each row sees only its last 16 keys."""
    chunks = metadata.chunks
    metadata.chunks = lambda window, cache: chunks(16, cache)
    return metadata


def latent_lost_write(layer):
    def update(sound, latent, rotary_key, cache, slots, *others):
        sound(latent, rotary_key, cache, slots.where(slots % 8 != 5, -1), *others)

    return faults._under(layer.impl, "do_kv_cache_update", update)


def _absorbed(name, change):
    @contextlib.contextmanager
    def plant(layer):
        weights = getattr(layer, name)
        sound = weights.data
        weights.data = change(sound)
        yield
        weights.data = sound

    return plant


absorbed_values_off = _absorbed("W_UV", lambda weights: weights * 1.05)
absorbed_keys_of_next_head = _absorbed("W_UK_T", lambda weights: weights.roll(1, 0))
latent_scale_in_decode = faults.in_decode(scale)
