from vllm_toy.host.platform import HostPlatform


class NeighbourPlatform(HostPlatform):
    """Another package's platform, which happens to need no card."""
