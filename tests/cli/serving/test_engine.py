"""What the server's engine leaves behind."""

import threading

import gllm_ext
from gllm_ext._cli.serving.engine import Engine
from support.small_models import gguf_file


def test_closing_ends_the_thread_that_polls_for_outputs():
    """It would spin, and every other thread of the process would wait for the GIL after each call into torch."""
    before = set(threading.enumerate())
    engine = Engine("m", gllm_ext.load_model(gguf_file()), gllm_ext.load_tokenizer(gguf_file()), 1024)
    (thread,) = (each for each in set(threading.enumerate()) - before if each.name == "continuous-batching-outputs")
    engine.runner.close()
    thread.join(60)
    assert not thread.is_alive()
    assert not engine.is_dead, "or a server that was told to stop would report an error"
