"""Kernels are compiled loops over NumPy arrays. Of distlm, this package imports only `forks`.

A kernel is written in Python, in the small language of `language`, beside a NumPy function that defines what
it must compute. LLVM compiles all of them once for each kind of processor, so no C compiler is needed.
Calling a kernel runs it at once, unless a `Tape` is recording, which replays many calls on several threads.
"""
