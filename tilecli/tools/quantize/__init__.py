"""The `quantize` and `dequantize` commands."""
