"""Turns a graph into steps, each one fused kernel or one routine, and runs them."""
