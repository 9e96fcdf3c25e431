"""Python processes that start at once: forks of a server which has imported torch and transformers already.

A test of what happens at import or at exit needs a fresh process instead.
"""

import multiprocessing
import os
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tunecli.training.run", "bitsandbytes", "transformers.models.llama.modeling_llama"])


class Python:
    """Runs `python -m MODULE ...` or `python -c CODE ...`. It has the parts of `Popen` that the tests use."""

    def __init__(self, *arguments, cwd=None, **variables):
        readers, writers = zip(*(_CONTEXT.Pipe(duplex=False) for _ in range(2)), strict=True)
        given = list(map(str, arguments)), cwd or os.curdir, os.environ | variables, writers
        self._process = _CONTEXT.Process(target=_run, args=given)
        self._process.start()
        self.stdout, self.stderr = (os.fdopen(os.dup(reader.fileno())) for reader in readers)
        for end in (*readers, *writers):
            end.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self.stdout.close()
        self.stderr.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode

    def communicate(self, timeout=None):
        with ThreadPoolExecutor(2) as readers:
            outputs = [readers.submit(pipe.read) for pipe in (self.stdout, self.stderr)]
            if self.wait(timeout) is None:
                self._process.kill()
        return tuple(output.result() for output in outputs)


def _run(arguments, cwd, environment, pipes):
    for number, pipe in enumerate(pipes, start=1):
        os.dup2(pipe.fileno(), number)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(cwd)
    os.environ.update(environment)
    flag, program, *rest = arguments
    sys.argv = [program, *rest]
    if flag == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {"__name__": "__main__"})
