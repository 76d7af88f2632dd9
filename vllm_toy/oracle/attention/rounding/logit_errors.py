"""How errors in the logits move the output. Both budgets use it."""

from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.formula import Block, Softmax

# About five standard deviations of two roundings, in units of roundoff.
LOGIT_MARGIN = 3.0


def operand_noise(block: Block) -> Tensor:
    """The size of each logit's error, `[h, r, c]` in units of roundoff, if Q and K are rounded."""
    noise = block.query.square() @ block.key.square().mT
    noise.sqrt_().mul_(abs(block.scale))
    if block.softcap:
        slope_of_cap = 1 - (block.products() / block.softcap).square_()
        noise.mul_(slope_of_cap)
    if block.score_gain is not None:
        noise.mul_(block.score_gain[..., None])
    return noise


def distances_to_values(block: Block, output: Tensor) -> Tensor:
    """`norm(v_j - o)`, `[h, r, c]`."""
    squares = (-2 * output) @ block.value.mT
    squares.add_(block.value_squares[:, None])
    squares.add_(output.square().sum(-1, keepdim=True))
    return squares.clamp_(min=0).sqrt_()


def swing(block: Block, softmax: Softmax, half_width: Tensor) -> Tensor:
    """How far the output moves, `[h, r]`, if each logit is off by about `half_width`."""
    if block.hidden is not None:
        half_width = half_width.masked_fill(block.hidden, 0)
    distances = distances_to_values(block, softmax.output)
    first_order = vector_norm(softmax.weights * half_width * distances, dim=-1)

    # Past first order, a key gains on the top key by the worst case of both logits. Weights
    # are taken from the logits again, because one that underflowed can still gain.
    gain = 2 * (half_width + half_width.gather(-1, softmax.top_key))
    log_weights = block.logits().sub_(softmax.log_sum[..., None])
    reached = log_weights.add_(gain).clamp_(max=0).exp_()
    excess = reached.sub_(softmax.weights * gain.add_(1)).clamp_(min=0)
    excess.scatter_(-1, softmax.top_key, 0)
    # An average of values cannot end up further away than the furthest of them.
    furthest = (distances * (excess > 0)).amax(dim=-1)
    higher_order = vector_norm(excess.mul_(distances), dim=-1).minimum(furthest)
    return LOGIT_MARGIN * first_order + higher_order
