"""Spares Triton's interpreter two chores that take most of its time and change no result."""

import dataclasses
from functools import cache

from triton.runtime import interpreter


@cache
def _prepared(function):
    interpreter._patch_lang(function.fn)
    return function.rewrite()


def install():
    # It would patch the whole language again at each call within a kernel, though the launch has done so.
    interpreter.InterpretedFunction.__call__ = lambda self, *values, **named: _prepared(self)(*values, **named)
    # It would repeat each integer operation in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
