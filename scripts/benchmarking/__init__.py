"""What scripts/benchmark and scripts/gpu-check share."""
