"""Makes JAX lower small functions faster. Older releases are left alone.

XLA's flag ``xla_cpu_use_fusion_emitters=false`` is no remedy: with it a test of the reference never ends.
"""

import functools
import pkgutil

from support.peers import older


def speed_up(set_attribute):
    """Compile a function in one piece, and lower all in one MLIR context, which is slow to make."""
    if older("jax", "0.10"):
        return
    compiler, mlir = map(pkgutil.resolve_name, ("jax._src.compiler", "jax._src.interpreters.mlir"))
    options_of, context = compiler.get_compile_options, _context(mlir)

    def in_one_piece(*arguments, env_options_overrides=None, **others):
        flags = {"xla_cpu_parallel_codegen_split_count": 1, **(env_options_overrides or {})}
        return options_of(*arguments, env_options_overrides=flags, **others)

    set_attribute(compiler, "get_compile_options", in_one_piece)
    set_attribute(mlir, "make_ir_context", lambda: context)


@functools.cache
def _context(mlir):
    return mlir.make_ir_context()
