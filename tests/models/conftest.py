import pytest
import torch

from tests.support.modules import vllm_context


@pytest.fixture(autouse=True)
def vllm_config():
    with vllm_context() as config, torch.no_grad():
        yield config
