"""From bytes to cells, and what a column's name says about them."""
