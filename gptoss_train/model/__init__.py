"""The gpt-oss model as plain torch modules, which know no DeepSpeed and no process group.

Start with `gpt_oss`, which has the architecture. `spec` says which model a command works with: where its weights come
from, and which of them are frozen or quantized.
"""
