"""Tells a model of its tools, and says how to find its calls in an answer."""

import json
from types import SimpleNamespace
from typing import Any

from transformers.cli.serving.utils import get_response_template

from gllm_ext._cli.serving.bodies import ChatRequest, Message, Tool

_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>. Its result will come back in \
<tool_response>. If none helps, answer as usual."""


class Dialect:
    """A GGUF file does not say how its model writes calls, so the markers in its chat template decide."""

    def __init__(self, tokenizer: Any) -> None:
        text = str(tokenizer.chat_template or "")
        markers = {
            "qwen3_5": ("<|im_start|>", "<function="),
            "qwen3": ("<|im_start|>", "<tool_call>"),
            "gemma4": ("<|tool_call>",),
        }
        kind = next((kind for kind, needed in markers.items() if all(each in text for each in needed)), None)
        self.own_template = get_response_template(tokenizer, SimpleNamespace(model_type=kind))  # type: ignore[arg-type]
        """It is None if transformers cannot parse the model's own calls. The system prompt then asks for Qwen's."""
        self.asked_template = get_response_template(None, SimpleNamespace(model_type="qwen3"))  # type: ignore[arg-type]

    def conversation(self, messages: list[Message], tools: list[Tool]) -> tuple[list[dict[str, Any]], Any]:
        """Returns the messages and the tools for the chat template."""
        turns, described = list(map(_turn, messages)), [tool.model_dump() for tool in tools]
        if self.own_template is not None:
            return turns, described or None
        plain: list[dict[str, Any]] = []
        for turn in turns:
            calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in turn.pop("tool_calls", ())]
            turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
            if is_result := turn["role"] == "tool":
                turn = {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
            if is_result and plain and plain[-1]["role"] == "user":  # Many templates want the roles to alternate.
                plain[-1]["content"] += f"\n{turn['content']}"
            else:
                plain.append(turn)
        if tools:
            own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
            instructions = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in described))
            plain.insert(0, {"role": "system", "content": "\n\n".join([*own, instructions])})
        return plain, None


def schema_of_call(request: ChatRequest) -> dict[str, Any] | None:
    """Returns the JSON schema that the answer must fit, if the request demands a call."""
    if (choice := request.tool_choice) in ("none", "auto"):
        return None
    functions = [
        tool.function for tool in request.tools if isinstance(choice, str) or tool.function.name == choice.function.name
    ]
    if not functions:
        raise ValueError("tool_choice demands a call, but tools has no such function")
    calls = [
        {
            "type": "object",
            # An id makes the parameters the root of their own references.
            "properties": {"name": {"const": each.name}, "arguments": each.parameters | {"$id": f"urn:tool:{index}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, each in enumerate(functions)
    ]
    return {"anyOf": calls}


def _turn(message: Message) -> dict[str, Any]:
    turn = message.model_dump(exclude_none=True)
    turn["role"] = "system" if message.role == "developer" else message.role
    content = message.content or ""
    turn["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    for call in turn.get("tool_calls", ()):
        if isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.loads(arguments or "{}")  # Templates expect the object.
    return turn


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
