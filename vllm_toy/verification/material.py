"""The text and the pictures of the built-in workload. They are the same in every run."""

import random

import numpy as np
from PIL import Image

_SENTENCES = (
    "The ferry left at seven, although the fog had not yet lifted from the harbour.",
    "Marta counted 43 crates of pears and wrote the number on the back of her hand.",
    "Nobody on the island could remember when the lighthouse had last been painted.",
    "If the tide is low by noon, you can walk to the chapel without getting wet.",
    "A heron stood in the ditch behind the school and ignored the children entirely.",
    '"Have you seen my other glove?" asked the pilot, who was already ten minutes late.',
    "Bread rises more slowly in a cold kitchen, but it tastes better for the wait.",
    "In 1908 the council bought a second pump, which is still kept in the cellar.",
    "The function returns an empty list when the file has no header, and logs a warning.",
    "Copper conducts heat about twenty times as well as stainless steel does.",
    "She tuned the cello twice, opened the window, and began again from the slow movement.",
    "Three roads meet at the mill: one to the coast, one to the quarry, one to nowhere.",
    "The invoice came to $218.50, including delivery and a deposit on the barrels.",
    "By October the bees had stopped flying, and the orchard smelled of wet leaves.",
    "To find the area of a triangle, multiply its base by its height and halve the result.",
    "His grandmother spoke four languages and complained about the weather in all of them.",
    "Der Zug nach Bremen hat heute leider eine halbe Stunde Verspätung, sagte der Schaffner.",
    "The night nurse checked each chart, dimmed the lamps, and sat down to her tea.",
    "Most of the map was blank, apart from a river that someone had drawn in pencil.",
    "Why the clock struck thirteen that evening has never been properly explained.",
    "A good knot is easy to tie, holds under load, and can be undone with cold fingers.",
    "The visiting team scored in the last minute, and the whole stand fell silent.",
    "Please return the key to the office before Friday, or leave it with a neighbour.",
)
_MIN_WORDS = min(len(sentence.split()) for sentence in _SENTENCES)
QUESTION = "What do you see here, and which colours stand out?"
# Width and height. Thin pictures are cheap for a model that cuts the long side into tiles.
PICTURE_SIZES = ((232, 56), (42, 174))


def prose(num_words: int, seed: str) -> str:
    """At least that many words. With one seed, a shorter text is the start of a longer one."""
    generator = random.Random(seed)
    sentences: list[str] = []
    while len(sentences) * _MIN_WORDS < num_words:
        sentences += generator.sample(_SENTENCES, len(_SENTENCES))
    return " ".join(sentences)


def picture(width: int, height: int) -> Image.Image:
    """Smooth patches of colour under fine grain, so that no two patches look alike."""
    generator = np.random.default_rng([width, height])
    coarse = generator.integers(0, 256, (height // 12, width // 12, 3), dtype=np.uint8)
    patches = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    grain = Image.fromarray(generator.integers(0, 256, (height, width, 3), dtype=np.uint8))
    return Image.blend(patches, grain, 0.2)
