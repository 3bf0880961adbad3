# Any Hugging Face tokenizer: `tokenizer=hf tokenizer.name=ID_OR_FOLDER_OR_FILE`.
kind: hf
name: null
