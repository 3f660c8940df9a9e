"""Two studies side by side: how their exponents differ, and what one is worth in the other's compute."""
