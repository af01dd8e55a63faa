"""Streams an answer from `gllm-ext serve`, and has the model call a function.

gllm-ext serve model.gguf
python examples/openai_client.py [http://127.0.0.1:8000/v1]
"""

import json
import sys

import openai

client = openai.OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="unused")
ask = {"model": client.models.list().data[0].id, "max_tokens": 60}
messages = [{"role": "user", "content": "What is the weather like in Oslo?"}]

for chunk in client.chat.completions.create(messages=messages, stream=True, **ask):
    print(chunk.choices[0].delta.content or "", end="", flush=True)

city = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "weather", "parameters": city | {"additionalProperties": False}}}]
reply = client.chat.completions.create(messages=messages, tools=tools, tool_choice="required", **ask).choices[0].message
(call,) = reply.tool_calls
print(f"\nThe model calls {call.function.name} for {json.loads(call.function.arguments)['city']}.")

messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": "Sleet, 1 degree."}]
print(client.chat.completions.create(messages=messages, tools=tools, **ask).choices[0].message.content)
