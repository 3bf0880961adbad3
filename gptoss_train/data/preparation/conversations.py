"""The work on one batch of conversations."""

import json

import numpy as np

from gptoss_train.data.chat.encoder import ChatEncoder
from gptoss_train.data.chat.messages import ASSISTANT
from gptoss_train.data.preparation.batches import Encoded
from gptoss_train.data.preparation.holdout import text_hash
from gptoss_train.data.sources.conversations import Placed
from gptoss_train.data.store.shards import CONVERSATION_DTYPE, DOCUMENT
from gptoss_train.errors import UserError, as_user_error

_ENDLESS = "gets no token from the chat template that ends the answer, so the model will not learn to stop."


def encode_conversations(encoder: ChatEncoder, rows: list[bytes]) -> Encoded:
    kept, stored, warnings = [], [np.empty(0, CONVERSATION_DTYPE)], dict[str, tuple[int, str]]()
    for number, row in enumerate(rows):
        if not row:
            continue
        assert isinstance(row, Placed)
        conversation = json.loads(row)
        if all(message["role"] != ASSISTANT for message in conversation["messages"]):
            warnings.setdefault("unanswered", (number, "has no message of the assistant. Such rows count as empty."))
            continue
        with as_user_error(f"{row.where}: "):
            chat = encoder.encode(conversation)
            if not chat.predicted[1:].any():
                raise UserError("the chat template gives the assistant no tokens in it")
        if chat.left_out:
            warnings.setdefault("left out", (number, f"has {chat.left_out} that the chat template leaves out."))
        if not chat.stops and conversation["messages"][-1]["role"] == ASSISTANT:
            warnings.setdefault("endless", (number, _ENDLESS))
        kept.append(number)
        stored.append(np.where(chat.predicted, chat.ids, ~chat.ids))
    documents = np.zeros(len(kept), DOCUMENT)
    documents["hash"], documents["length"] = [text_hash(rows[each]) for each in kept], [len(ids) for ids in stored[1:]]
    return Encoded(documents, np.array(kept, np.int64), np.concatenate(stored), len(rows), warnings)
