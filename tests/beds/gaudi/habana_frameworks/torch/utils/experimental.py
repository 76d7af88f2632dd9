import enum


class synDeviceType(enum.Enum):
    synDeviceGaudi2 = enum.auto()
    synDeviceGaudi3 = enum.auto()


def _get_device_type():
    """On Gaudi 3, vllm-gaudi's decode would use a fused kernel whose source is closed."""
    return synDeviceType.synDeviceGaudi2


def _data_ptr(tensor):
    return tensor.data_ptr()
