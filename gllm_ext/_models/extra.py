"""Checks for the optional packages that the extras install."""

import importlib.util

# Each has what it is for, and the packages that show it to be installed.
_EXTRAS = {
    "models": ("loading models", ("transformers",)),
    "train": ("an adapter", ("peft",)),
    "json": ("a JSON schema", ("llguidance",)),
    "serve": ("serving", ("fastapi", "uvicorn", "openai", "rich")),
}


def require_extra(extra: str = "models") -> None:
    purpose, packages = _EXTRAS[extra]
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"{purpose} needs the {extra!r} extra; in gllm_ext's source folder, run: pip install '.[{extra}]'",
                name=package,
            )
