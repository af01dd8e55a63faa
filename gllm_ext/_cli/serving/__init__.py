"""Runs transformers' server over a model that gllm_ext has loaded. Importing its modules needs the `serve` extra.

The routes, the replies and the scheduler are transformers'. This package adds the checks of a request, each request's
own sampling settings, stop strings and schemas, and tool calls for any chat model.
"""
