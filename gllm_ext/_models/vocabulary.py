"""The tokens that a GGUF file lists, and which of them are special."""

from enum import IntEnum

from gllm_ext._models.metadata import Metadata
from gllm_ext._models.settings import MAX_SIZES

MAX_TOKEN_LENGTH = 1 << 10


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)  # Matched whole, before any merge.

# A file names one end token, but chat models often close their turn with another, known only by its text.
END_OF_TURN = {
    "<|eot_id|>",  # Llama 3
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",  # Qwen, Phi-4 and others that speak ChatML
    "<|endoftext|>",
    "<end_of_turn>",  # Gemma
    "<eos>",
    "<|end|>",  # Phi-3
}
_SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self.kind = metadata.get("tokenizer.ggml.model", str, "none")
        self.tokens = metadata.array("tokenizer.ggml.tokens", str)
        if len(self.tokens) > MAX_SIZES["vocab_size"]:
            raise metadata.error(f"it has {len(self.tokens)} tokens; the limit is {MAX_SIZES['vocab_size']}")
        if (longest := max(map(len, self.tokens), default=0)) > MAX_TOKEN_LENGTH:
            raise metadata.error(f"a token has {longest} characters; the limit is {MAX_TOKEN_LENGTH}")
        self.types = metadata.array("tokenizer.ggml.token_type", int) or [TokenType.NORMAL] * len(self.tokens)
        if len(self.types) != len(self.tokens):
            raise metadata.error(f"it has {len(self.tokens)} tokens, but {len(self.types)} token types")

    def special_id(self, role: str) -> int | None:
        """The id of the token that is "bos", "eos", "eot", "eom", "unknown" or "padding"."""
        default = _SENTENCEPIECE_DEFAULT_IDS.get(role) if self.kind == "llama" else None
        token_id = self._metadata.get(f"tokenizer.ggml.{role}_token_id", int, default)
        # Files in use say "none" with -1 or its unsigned twin, and llama.cpp accepts them.
        return token_id if token_id is not None and 0 <= token_id < len(self.tokens) else None

    def special_token(self, role: str) -> str | None:
        token_id = self.special_id(role)
        return None if token_id is None else self.tokens[token_id]

    def stop_ids(self) -> list[int]:
        """Every token that ends generation, the file's own end token first."""
        stated = [self.special_id(role) for role in ("eos", "eot", "eom")]
        known = [token_id for token_id, token in enumerate(self.tokens) if token in END_OF_TURN]
        return [token_id for token_id in dict.fromkeys([*stated, *known]) if token_id is not None]
