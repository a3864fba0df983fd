"""The cases that `smoke` runs, and how it shows them."""
