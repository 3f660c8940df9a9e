"""Models, data, the training step and studies."""
