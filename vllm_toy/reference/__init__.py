"""transformers' model of a checkpoint: its weights, its noise and the map of its modules."""
