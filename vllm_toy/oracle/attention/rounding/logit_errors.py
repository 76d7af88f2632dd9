"""How errors in the logits move the output. Both budgets use it."""

from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.formula import Chunk, Softmax

# About five standard deviations of two roundings, in units of roundoff.
LOGIT_MARGIN = 3.0


def operand_noise(chunk: Chunk) -> Tensor:
    """The size of each logit's error, `[h, r, c]` in units of roundoff, if Q and K are rounded."""
    noise = chunk.query.square() @ chunk.key.square().mT
    noise.sqrt_().mul_(abs(chunk.scale))
    if chunk.softcap:
        slope_of_cap = 1 - (chunk.products() / chunk.softcap).square_()
        noise.mul_(slope_of_cap)
    if chunk.score_gain is not None:
        noise.mul_(chunk.score_gain[..., None])
    return noise


def distances_to_values(chunk: Chunk, output: Tensor) -> Tensor:
    """`norm(v_j - o)`, `[h, r, c]`."""
    squares = (-2 * output) @ chunk.value.mT
    squares.add_(chunk.value_squares[:, None])
    squares.add_(output.square().sum(-1, keepdim=True))
    return squares.clamp_(min=0).sqrt_()


def output_shift(chunk: Chunk, softmax: Softmax, half_width: Tensor) -> Tensor:
    """How far the output moves, `[h, r]`, if each logit is off by about `half_width`."""
    if chunk.hidden is not None:
        half_width = half_width.masked_fill(chunk.hidden, 0)
    distances = distances_to_values(chunk, softmax.output)
    first_order = vector_norm(softmax.weights * half_width * distances, dim=-1)

    # Past first order, a key gains on the top key by the worst case of both logits. Weights
    # are taken from the logits again, because one that underflowed can still gain.
    gain = 2 * (half_width + half_width.gather(-1, softmax.top_key))
    log_weights = chunk.logits().sub_(softmax.log_sum[..., None])
    reached = log_weights.add_(gain).clamp_(max=0).exp_()
    excess = reached.sub_(softmax.weights * gain.add_(1)).clamp_(min=0)
    excess.scatter_(-1, softmax.top_key, 0)
    # An average of values cannot end up further away than the furthest of them.
    furthest = (distances * (excess > 0)).amax(dim=-1)
    higher_order = vector_norm(excess.mul_(distances), dim=-1).minimum(furthest)
    return LOGIT_MARGIN * first_order + higher_order
