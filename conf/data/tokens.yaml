# Token ids that another tool made, or a folder from `gptoss prepare out=`:
# `data=tokens 'data.paths=[corpus_text_document]' tokenizer=hf tokenizer.name=ID_OR_FOLDER`.
kind: tokens
paths: []
val_paths: []
text_field: input_ids
dtype: null
