"""`python -m litmodel` in a process of its own, on the CPU, without the wait for its imports.

Importing torch and Lightning takes ten seconds, and training a tiny model takes one. So a server imports them once, and
each process is a fork of it. A test of what happens as Python starts or exits needs `subprocess` instead.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import resource
import runpy
import sys
from contextlib import contextmanager
from unittest.mock import patch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lightning.fabric", "litmodel.cli.finetune"])
_SAFE_TO_FORK = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # neither CUDA nor a thread pool survives a fork


@contextmanager
def started(*commands, env=None, cwd=None, max_file_size=None, stderr=None):
    """A `multiprocessing.Process` that runs the commands in turn until one of them fails."""
    with patch.dict(os.environ, _SAFE_TO_FORK):
        multiprocessing.forkserver.ensure_running()
    commands = [[str(word) for word in command] for command in commands]
    env = dict(env or os.environ) | _SAFE_TO_FORK
    process = _CONTEXT.Process(target=_run_each, args=(commands, env, cwd, max_file_size, stderr))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run(*command, timeout=200, **options):
    """The exit status of one command, and the stderr of all the processes that it starts."""
    reader, writer = _CONTEXT.Pipe(duplex=False)
    with reader, writer, started(command, stderr=writer, **options) as process:
        writer.close()  # the pipe ends once nobody has it open for writing
        shown = b""
        while reader.poll(timeout) and (more := os.read(reader.fileno(), 65536)):
            shown += more
        process.join(timeout)
        return process.exitcode, shown.decode()


def _run_each(commands, env, cwd, max_file_size, stderr):
    os.environ.clear()
    os.environ.update(env)
    if cwd:
        os.chdir(cwd)
    if stderr:
        os.dup2(stderr.fileno(), sys.stderr.fileno())
    if max_file_size:  # Python ignores SIGXFSZ, so a write beyond this size raises, as on a full disk
        sys.dont_write_bytecode = True  # or half a .pyc would break every later import
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    for command in commands:
        sys.argv[1:] = command
        try:
            # With `--devices 2`, Fabric starts the other process from `sys.argv` and the name of `__main__`.
            runpy.run_module("litmodel", run_name="__main__", alter_sys=True)
        except SystemExit as end:
            if end.code:
                raise
