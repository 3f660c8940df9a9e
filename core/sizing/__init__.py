"""From a question and a law to a model, with its costs and intervals."""
