"""Conversations written as one string: "Human: ...", "Assistant: ..."."""

import re

from tunecli.data.records import Message

_SPEAKER = "(Human|User|Assistant|System): ?"
_OPENING = re.compile(r"\s*(?:Human|User|System):")
# A single line break parts turns only where blank lines don't, since an answer may quote a dialogue.
_BORDERS = [re.compile(rf"(?:\A\s*|{gap}){_SPEAKER}") for gap in (r"\r?\n\r?\n", r"\r?\n")]


def read_transcript(text: str) -> list[Message] | None:
    if not _OPENING.match(text):
        return None
    for border in _BORDERS:
        _, *pieces = border.split(text)
        if "Assistant" in pieces[::2]:
            return [
                {"role": "user" if speaker == "Human" else speaker.lower(), "content": content}
                for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
            ]
    return None
