"""From a law to a model size."""
