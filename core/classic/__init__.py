"""The three approaches of Hoffmann et al. 2022, one-variable laws, and the checks on them."""
