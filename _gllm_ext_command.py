"""Starts `gllm-ext` from outside the package, so that Ctrl-C is quiet in the seconds that its import takes too."""

import signal


def main() -> int:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to clean up yet.
    from gllm_ext import _cli

    signal.signal(signal.SIGINT, handler)
    return _cli.main()
