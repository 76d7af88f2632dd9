"""What tests share: generated checkpoints, engines, servers and planted faults."""
