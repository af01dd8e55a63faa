"""Runs plans on Apple's GPUs, as runs of dispatches."""
