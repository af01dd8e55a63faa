"""Decodes one answer at a time for the command line and the server, with a KV cache that outlives the answer."""
