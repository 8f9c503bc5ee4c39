"""A kernel as a graph of values, from Triton's first intermediate form (TTIR). The slow stages of compiling are skipped."""

from typing import Any

import triton
from triton._C.libtriton import ir, passes
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature


def text_of(kernel: Any, args: tuple, constants: dict[str, Any]) -> tuple[str, list[tuple[str, Any]]]:
    """The TTIR with every call inlined, and the name and the value of each argument that it still has."""
    target = triton.runtime.driver.active.get_current_target()
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    arguments, specialization, options = bind(*args, **constants)
    options, signature, constexprs, attributes = kernel._pack_args(backend, constants, arguments, specialization, options)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options), backend.get_module_map()
    module = ASTSource(kernel, signature, constexprs, attributes).make_ir(target, options, *functions, context)
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    manager.run(module, "inline")
    return str(module), signature
