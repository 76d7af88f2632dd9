"""The versions of the packages that bear on a result. It imports none of them."""

from importlib.metadata import distributions

from vllm_toy import __version__


def installed_versions() -> dict[str, str]:
    names = ("vllm", "vllm_gaudi", "torch", "transformers", "triton", "habana_torch_plugin")
    found = {name: package.version for name in names for package in distributions(name=name)}
    return {"vllm_toy": __version__, **found}
