"""The server of the template `code-interpreter`.

`server` speaks HTTP, `contexts` keeps a process for each context, and `kernel` is what that process runs. Each is
forked from one that has imported `notebook`, and with it the libraries, so a new context imports nothing. The
kernel hands each cell to `notebook`, `bash` or `javascript`.
"""
