// Of a row that is split: its largest size as bits, and how many of its elements are too small to keep their precision.
typedef struct { u32 peak, lost; } RowFacts;

// The power of two that brings a row's peak, given as bits, to [2**14, 2**15), as far as one f32 factor can.
DEVICE int exponent_of(u32 peak) { return max((int)(peak >> 23) - 127 - 14, -126); }

DEVICE f32 power_of_two(int exponent) { return as_float((u32)(exponent + 127) << 23); }
