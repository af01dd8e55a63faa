"""Ends a stream of text before the first stop string, however the text is cut into pieces."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = [stop for stop in stops if stop], ""
        self.is_stopped = False

    def feed(self, text: str, *, is_last: bool = False) -> str:
        """Returns the text that can be shown. What may be the start of a stop string is held back."""
        if self.is_stopped:
            return ""
        text = self._held + text
        # The one that is complete first counts, as it would if the text came a character at a time.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.is_stopped = True
            return text[: min(found)[1]]
        first = max(len(text) - max(map(len, self._stops), default=0), 0)
        starts = () if is_last else range(first, len(text))
        end = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[end:]
        return text[:end]
