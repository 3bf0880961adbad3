"""The work on one batch of conversations."""

import json

import numpy as np

from gptoss_train.data.chat.encoder import ChatEncoder, EncodedChat
from gptoss_train.data.chat.messages import ASSISTANT
from gptoss_train.data.preparation.batches import Encoded
from gptoss_train.data.preparation.holdout import text_hash
from gptoss_train.data.sources.chat_reader import ConversationJson
from gptoss_train.data.store.shards import CHAT_DOCUMENT, CONVERSATION_DTYPE, MAX_ANSWER_HASHES
from gptoss_train.errors import as_user_error

_UNANSWERED = "has no message of the assistant to learn. Such rows count as empty."


def encode_conversations(encoder: ChatEncoder, rows: list[bytes]) -> Encoded:
    """Make the documents of each row. They all have the row's hash, so they are trained on or held out together."""
    kept = []
    stored = []
    answers = []
    warnings: dict[str, tuple[int, str]] = {}
    for number, row in enumerate(rows):
        if not row:
            continue
        assert isinstance(row, ConversationJson)
        with as_user_error(f"{row.where}: "):
            chats = _as_version_1(encoder, row) if row.is_first_reader else encoder.encode(row.row, row.field)
        if not chats:
            warnings.setdefault("unanswered", (number, _UNANSWERED))
        for chat in chats:
            if chat.dropped:
                text = f"has {chat.dropped} that the chat template leaves out. No answer is learnt without it."
                warnings.setdefault("left out", (number, text))
            kept.append(number)
            answers.append(row.answer_hashes + row.answer_hashes[-1:] * (MAX_ANSWER_HASHES - len(row.answer_hashes)))
            stored.append(np.where(chat.loss_mask, chat.ids, ~chat.ids))
    hashes = {number: text_hash(rows[number]) for number in set(kept)}
    documents = np.zeros(len(kept), CHAT_DOCUMENT)
    documents["hash"] = [hashes[number] for number in kept]
    documents["length"] = [len(ids) for ids in stored]
    if any(answers):  # version 1 of the readers has none
        documents["answers"] = np.array(answers, np.uint64)
    ids = np.concatenate([np.empty(0, CONVERSATION_DTYPE), *stored])
    return Encoded(documents, np.array(kept, np.int64), ids, len(rows), warnings)


def _as_version_1(encoder: ChatEncoder, row: ConversationJson) -> list[EncodedChat]:
    """Encode a row for a run that began under version 1 of the readers.

    That version refused these marks, so the run has no rows with them.
    """
    conversation = json.loads(row)
    answers = [message for message in conversation["messages"] if message["role"] == ASSISTANT]
    if any(answer.get(key) == 0 for answer in answers for key in ("weight", "train")):
        return encoder.encode(row.row, row.field)
    return [encoder.encode_whole(conversation)] if answers else []
