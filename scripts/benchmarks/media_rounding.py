"""How far sound libraries differ when they resize or resample, over `preprocessing`'s tolerance.

The tolerances were set on other pictures and sounds. Give more pictures as arguments.
"""

import argparse
import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torchaudio.functional
import transformers as tf
from PIL import Image

from scripts.benchmarks.measuring import print_table
from vllm_toy.oracle.media import RESAMPLED, RESIZED, compare
from vllm_toy.reference.decoding import Sound, as_displayed
from vllm_toy.verification.workload.generated_media import picture, sound

PROCESSORS = {
    "CLIP": {},
    "Gemma3": {"size": {"height": 448, "width": 448}},
    "Qwen2VL": {"size": {"shortest_edge": 56**2, "longest_edge": 448**2}},
    "Pixtral": {"size": {"longest_edge": 448}},
    "Idefics3": {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 256}},
}
RATE = 16000


def generated_pictures() -> Iterator[Image.Image]:
    generator = np.random.default_rng(2)
    for seed in range(11, 17):
        width, height = generator.integers(40, 900, 2).tolist()
        yield picture(width, height, seed)
    yield Image.effect_mandelbrot((610, 420), (-0.9, 0, -0.5, 0.3), 80).convert("RGB")
    yield Image.fromarray(generator.integers(0, 256, (190, 310, 3), dtype=np.uint8))


def picture_ratios(image: Image.Image) -> Iterator[tuple[str, float]]:
    in_floats = torch.from_numpy(np.array(image)).permute(2, 0, 1).float()
    for name, options in PROCESSORS.items():
        processor = getattr(tf, f"{name}ImageProcessor")(**options)
        with_pillow = getattr(tf, f"{name}ImageProcessorPil")(**options)
        process = functools.partial(processor, return_tensors="pt")
        raw = process(in_floats, do_rescale=False, do_normalize=False)
        # On a GPU, torchvision resizes in floats, and then rounds to bytes.
        raw["pixel_values"] = raw["pixel_values"].clamp(0, 255).round()
        expected = process(image)
        pairs = {
            "Pillow": (with_pillow(image, return_tensors="pt"), expected),
            "resized in floats": (raw, process(image, do_rescale=False, do_normalize=False)),
            "fault: the nearest pixel": (process(image, resample=0), expected),
            "fault: another filter": (
                process(image, resample=3 if processor.resample == 2 else 2),
                expected,
            ),
        }
        for way, (found, right) in pairs.items():
            found, right = ({"pixels": x["pixel_values"]} for x in (found, right))
            yield from ((way, x.ratio) for x in compare(found, right, RESIZED).differences)


def sound_ratios(samples: np.ndarray, rate: int) -> Iterator[tuple[str, float]]:
    def features(resampled: np.ndarray) -> dict[str, torch.Tensor]:
        return tf.WhisperFeatureExtractor()(resampled, sampling_rate=RATE, return_tensors="pt")

    right = Sound(samples, rate).at_rate(RATE)
    kaiser = functools.partial(
        torchaudio.functional.resample,
        torch.from_numpy(samples),
        rate,
        RATE,
        resampling_method="sinc_interp_kaiser",
    )
    times = np.arange(len(right)) * rate / RATE
    ways = {
        "a Kaiser window of 32 taps": kaiser(lowpass_filter_width=16, rolloff=0.97, beta=9.0),
        "a Kaiser window of 128 taps": kaiser(lowpass_filter_width=64, rolloff=0.95),
        "fault: the nearest sample": samples[times.astype(int)],
        "fault: twice as loud": 2 * right,
    }
    for way, found in ways.items():
        [difference] = compare(features(np.asarray(found)), features(right), RESAMPLED).differences
        yield way, difference.ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*", type=Path)
    given = [as_displayed(Image.open(path)) for path in parser.parse_args().pictures]
    results = [x for image in (*generated_pictures(), *given) for x in picture_ratios(image)]
    for seed, rate in enumerate(2 * (8000, 22050, 44100, 48000), 11):
        results += sound_ratios(sound(rate * (seed - 7) // 5, seed).astype("f4"), rate)
    ratios = defaultdict(list)
    for way, ratio in results:
        ratios[way].append(ratio)
    rows = [
        [way, str(len(x)), f"{np.median(x):.2f}", f"{max(x):.2f}", str(sum(r > 1 for r in x))]
        for way, x in ratios.items()
    ]
    print_table(["Way", "Cases", "Median", "Largest", "Called a bug"], rows)


if __name__ == "__main__":
    main()
