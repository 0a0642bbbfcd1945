"""Convolutions in C++: direct, depthwise, or by Winograd's transforms."""
