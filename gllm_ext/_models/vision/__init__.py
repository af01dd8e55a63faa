"""Reads the vision towers of llama.cpp's mmproj files, and builds the processors that feed them."""
