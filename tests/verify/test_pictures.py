"""Pictures as users bring them, and models that take them in their own way."""

import copy
import io
from unittest import mock

import numpy as np
import pytest
import transformers as tf
from PIL import ExifTags, Image

import vllm_toy
from tests.support import vision_checkpoints
from tests.support.checkpoints import TEXT
from tests.support.traces import toy
from tests.verify.engines import assert_all_is_rounding, engine
from vllm_toy.errors import InputError
from vllm_toy.reference.media_files import Media
from vllm_toy.verification.workload.generated_media import picture

UPSIDE_DOWN = 3


def tagged(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    picture(56, 42).save(file, "JPEG", exif=tags)
    return file


def half_transparent():
    image = picture(56, 42).convert("RGBA")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


@pytest.mark.engine
def test_a_picture_is_judged_as_it_is_displayed(checkpoint):
    def verify(*images):
        return vllm_toy.verify(llm, "Hello", images=images)

    with engine(checkpoint("llava"), mm_processor_cache_gb=0) as llm:
        assert_all_is_rounding(verify(*(Image.open(tagged(x)) for x in (3, 6)), half_transparent()))
        with mock.patch("vllm.multimodal.parse.normalize_image", lambda image: image):
            assert verify(Image.open(tagged(UPSIDE_DOWN))).verdict == "bug"


def test_the_command_leaves_turning_and_flattening_to_the_engine(tmp_path):
    (tmp_path / "a.jpg").write_bytes(tagged(UPSIDE_DOWN).getvalue())
    half_transparent().save(tmp_path / "b.png")
    with mock.patch("vllm_toy.verification.engines.run_job", side_effect=InputError) as run_job:
        toy("verify", "model", "--image", tmp_path / "a.jpg", "--image", tmp_path / "b.png")
    sent = run_job.call_args.args[0].images
    turned, transparent = (Media.from_url(url).open_image() for url in sent)
    assert turned.getexif()[ExifTags.Base.Orientation] == UPSIDE_DOWN
    assert np.array_equal(turned, Image.open(tmp_path / "a.jpg"))
    assert np.array_equal(transparent, half_transparent())


def write_paligemma(folder):
    tokenizer = vision_checkpoints.byte_tokenizer({"image_token": "<image>"}, ["\n"])
    images = tf.SiglipImageProcessor(size={"height": 56, "width": 56}, image_seq_length=16)
    processor = tf.PaliGemmaProcessor(images, tokenizer)
    config = tf.PaliGemmaConfig(
        text_config=copy.deepcopy(TEXT) | {"model_type": "gemma", "vocab_size": len(tokenizer)},
        vision_config=vision_checkpoints.SIGLIP | {"image_size": 56},
        image_token_index=tokenizer.image_token_id,
        projection_dim=TEXT["hidden_size"],
        hidden_size=TEXT["hidden_size"],
    )
    vision_checkpoints.save_vision_model(folder, config, processor)


@pytest.mark.engine
def test_a_model_that_takes_one_image_and_places_it_itself(tmp_path):
    write_paligemma(tmp_path)
    with engine(tmp_path) as llm:
        found = vllm_toy.verify(llm, quick=True)
    [request] = [request for request in found.requests if request.name == "images"]
    assert len(request.positions) == request.prompt_length + 7
    assert not any(gap.bars_a_pass for gap in found.unchecked), str(found)
    assert {part.finding.verdict for part in found.parts if "vision" in part.name} == {"rounding"}
    # In transformers the whole prompt attends both ways; in vLLM, only the image does.
    assert (found.first.kind, found.first.requests) == ("attention", ("images",))


@pytest.mark.engine
def test_a_request_that_vllm_refuses_costs_only_itself(checkpoint):
    with engine(checkpoint("llava")) as llm:
        with mock.patch("vllm.multimodal.parse.normalize_image", side_effect=ValueError("No.")):
            found = vllm_toy.verify(llm, "Hello", images=[picture(56, 42)])
        assert not llm.llm_engine.has_unfinished_requests()
    assert (found.verdict, [request.name for request in found.requests]) == (
        "unchecked",
        ["prompt 1"],
    )
    assert "'image 1': vLLM refused it with ValueError: No." in str(found)
