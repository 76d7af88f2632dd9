"""The reference model: transformers' model of a checkpoint, its weights, noise and modules."""
