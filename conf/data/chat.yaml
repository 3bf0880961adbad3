# Conversations, in files or on the Hub: data=chat data.paths=[chats.jsonl], or data=chat data.dataset=OWNER/NAME
kind: chat
paths: []
val_paths: []
dataset: null
