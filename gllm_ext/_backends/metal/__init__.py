"""The Metal back end, for Apple's GPUs. Its kernels are in csrc/metal.

The modules that launch them check their arguments and yield the dispatches, without running any. `backend` runs those
at once, and a plan keeps the dispatches of a decode step, to run them for each token.
"""

from gllm_ext._backends.metal import backend, device
from gllm_ext._backends.registry import register

register("mps", backend, device)
