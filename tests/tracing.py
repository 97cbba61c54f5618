"""Quicker tracing for the processes of the tests."""

import functools
import sys


def skip_stack_traces():
    """Stops TensorFlow from recording Python's stack for every op that it traces, which is a quarter of that work.

    The record only adds the place of an op's definition to its errors. This does nothing before TensorFlow's import.
    """
    if ops := sys.modules.get("tensorflow.python.framework.ops"):
        ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
