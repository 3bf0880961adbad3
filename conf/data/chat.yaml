# Conversations, in files or on the Hugging Face Hub: `data=chat 'data.paths=[chats.jsonl]'`, or `data=chat
# data.dataset=OWNER/NAME`.
kind: chat
paths: []
val_paths: []
dataset: null
