# The source code of the running Python's standard library, which is real text that needs no download.
kind: stdlib
