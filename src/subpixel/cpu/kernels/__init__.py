"""The native code, in two layers.

*Kernels* are plain Python functions that walk the work (``translator``). *Primitives* are their inner loops,
written over explicit LLVM vectors (``vector``) and unrolled for the instruction set when built.
Nothing here checks bounds: the planners size every buffer, and addresses that depend on data come
only from the tap tables, which point missing pixels at a spare one.
"""
