"""Chooses how a product runs on a GPU. It needs neither a GPU nor CUDA."""

from gllm_ext._planner.architectures import ARCHITECTURES, Target, target_of
from gllm_ext._planner.choice import forced_path, grouped_plan, plan_for
from gllm_ext._planner.plan import Plan

__all__ = ["ARCHITECTURES", "Plan", "Target", "forced_path", "grouped_plan", "plan_for", "target_of"]
