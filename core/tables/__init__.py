"""Run tables: reading them as they come, and writing them safely."""
