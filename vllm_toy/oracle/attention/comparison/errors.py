"""Ways to measure how far rows, `[..., Dv]`, are from those expected."""

import torch
from torch import Tensor
from torch.linalg import vector_norm


def distance(a: Tensor, b: Tensor) -> Tensor:
    """The norm of each row's difference; infinite where a value is not finite."""
    return vector_norm(a - b, dim=-1).nan_to_num_(torch.inf, torch.inf)


def best_gain(output: Tensor, expected: Tensor) -> Tensor:
    """The factor that brings each row of `expected` closest to `output`."""
    return (output * expected).sum(-1) / expected.square().sum(-1)


def error_after_gain(output: Tensor, expected: Tensor, log_gain: Tensor) -> Tensor:
    """The error that remains once each row is rescaled by up to `exp(log_gain)`."""
    limit = log_gain.clamp(max=30).exp()
    gain = best_gain(output, expected).nan_to_num_(1).clamp(1 / limit, limit)
    error = vector_norm(output - gain[..., None] * expected, dim=-1) / gain.clamp(min=1)
    return error.nan_to_num_(torch.inf, torch.inf)


def squared_error(error: Tensor, budget: Tensor) -> float:
    """The sum of squared errors, each in units of its budget."""
    return float((error / budget).nan_to_num_(0).clamp_(max=1e9).square().sum())
