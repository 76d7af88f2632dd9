import json
import shutil
from pathlib import Path

import pytest

from tests.gaudi import bed


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.engine)
            item.add_marker(pytest.mark.gaudi_bed)


@pytest.fixture(scope="session", autouse=True)
def _set_up():
    """Before any server starts, so that installing does not count against its deadline."""
    bed.output_of("true")


@pytest.fixture(scope="session")
def pixtrals(checkpoint, tmp_path_factory):
    """By family, a generated Pixtral in each format that the bed can load."""
    folder = tmp_path_factory.mktemp("mistral3_on_bed")
    shutil.copytree(checkpoint("mistral3"), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    # Newer transformers writes "axial" for the same rotation, which the bed's refuses.
    config["vision_config"]["rope_parameters"]["rope_type"] = "default"
    (folder / "config.json").write_text(json.dumps(config))
    return {"pixtral": checkpoint("pixtral"), "mistral3": folder}


@pytest.fixture(scope="session")
def windowed_checkpoint(checkpoint, tmp_path_factory):
    """A two-layer Mistral whose second layer sees only the last `bed.WINDOW` tokens."""
    folder = tmp_path_factory.mktemp("windowed")
    shutil.copytree(checkpoint("mistral"), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["sliding_window"] = bed.WINDOW
    # vllm-gaudi builds its window metadata only for a model with both kinds of layer.
    config["layer_types"] = ["full_attention", "sliding_attention"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def decoder(checkpoint, tmp_path_factory):
    """A two-layer Mistral with small blocks, prefix caching and chunks of 128 tokens."""
    flags = ["--block-size", bed.BLOCK_SIZE, "--max-num-batched-tokens", 128]
    with bed.shadowed(checkpoint("mistral"), tmp_path_factory.mktemp("decoder"), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def windowed(windowed_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed_server")
    flags = ["--block-size", bed.BLOCK_SIZE, "--toy-shadow-tensors", "all"]
    with bed.shadowed(windowed_checkpoint, folder, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def chunked_pixtral(checkpoint, tmp_path_factory):
    """Its chunks of 128 tokens split a request between its images."""
    folder = tmp_path_factory.mktemp("chunked")
    flags = ["--max-num-batched-tokens", 128, "--toy-shadow-parity"]
    with bed.shadowed(checkpoint("pixtral"), folder, *flags) as running:
        yield running
