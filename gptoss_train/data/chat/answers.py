"""Hashes of what a conversation teaches, which do not depend on how a file spells it."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from gptoss_train.data.chat.messages import Message
from gptoss_train.data.chat.row_schema import Chat


def answer_hashes(chat: Chat, most: int) -> list[int]:
    """Hash each of the first `most` messages that are learnt, together with all the messages before it."""
    hashes: list[int] = []
    so_far = hashlib.sha256()
    for message, mark in zip(chat.conversation["messages"], chat.marks, strict=True):
        so_far.update(json.dumps(_shown(message), sort_keys=True, default=str).encode())
        if mark.is_learnt and len(hashes) < most:
            hashes.append(int.from_bytes(so_far.digest()[:8], "little"))
    return hashes


def _shown(message: Message) -> list[Any]:
    """Leave out a message's marks, ids and metadata."""
    role = "system" if message["role"] == "developer" else message["role"]
    texts = [message.get(key, "").strip() for key in ("thinking", "content")]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [role, texts, [(function["name"], _arguments(function)) for function in functions]]


def _arguments(function: dict[str, Any]) -> Any:
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return arguments or {}
