"""The models that studies train and that answers are rounded to, and what they cost."""
