"""What this process has done that would be slow on a card."""

import torch


def reads():
    """How often the host has waited for a value from the device."""
    return torch.ops.gaudi_bed.reads()


def shapes():
    """By op, how many distinct sets of shapes it has met. Views do not count."""
    return dict(torch.ops.gaudi_bed.shapes())


def reset():
    torch.ops.gaudi_bed.reset()
