"""The package's own exceptions.

A wrong argument raises Python's ValueError, TypeError or IndexError instead, and an operation that a packed weight does
not support raises NotImplementedError.
"""

from gllm_ext._core.text import escape_control

_MESSAGE_END = 1000  # A long message keeps this many characters at each end.


class Error(Exception):
    """The base of gllm_ext's own errors."""


class FormatError(Error):
    """A file is damaged, or holds something that is not supported."""

    def __init__(self, message: str = "") -> None:
        # Messages quote the file, and end up on terminals.
        if len(message) > 3 * _MESSAGE_END:
            message = f"{message[:_MESSAGE_END]} ... {message[-_MESSAGE_END:]}"
        super().__init__(escape_control(message).replace("\n", r"\n"))


class DeviceNotFoundError(Error):
    """The device is absent, or gllm_ext has no kernels for it."""


class DriverError(Error):
    """The NVIDIA driver or macOS is too old, or the driver is not installed properly."""


class CompilerError(Error):
    """A kernel could not be compiled: NVRTC is missing or too old, a graph is being captured, or Metal refused it."""


class KernelLaunchError(Error):
    """CUDA or Metal refused a launch, or reported that an earlier kernel failed."""
