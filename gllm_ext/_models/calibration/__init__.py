"""Measures what a model's matrices multiply on a text, and how much their errors matter."""

from gllm_ext._models.calibration.inputs import calibrate

__all__ = ["calibrate"]
