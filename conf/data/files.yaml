# Your own text, in files, folders or globs: `data=files 'data.paths=[books,web/*.jsonl.gz]'`.
kind: files
paths: []
val_paths: []
text_field: text
