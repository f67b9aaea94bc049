"""Run code in fresh Python processes. The test process itself never imports vLLM."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
TIMEOUT = int(os.environ.get("TEST_CHILD_SECONDS", "600"))
#: Folders for the path of every child, after those that a test gives.
SITES = []


def run(*command, env=None, path=(), cwd=None, check=True, timeout=TIMEOUT):
    """Run a command with `path` before site-packages. A value of None in `env` unsets it."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*path, *SITES, TESTS]))}
    environment.update(env or {})
    with tempfile.TemporaryDirectory() as scratch:
        out, err = Path(scratch, "out"), Path(scratch, "err")
        # Files, not pipes, so that a process left behind can't hold the test up.
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                list(map(str, command)),
                env={name: str(value) for name, value in environment.items() if value is not None},
                cwd=cwd or scratch,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                check = True
                process.send_signal(signal.SIGABRT)  # `child.py` then shows where it hangs
                time.sleep(1)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        done = subprocess.CompletedProcess(
            command, process.returncode, out.read_text(), err.read_text()
        )
    if check:
        assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
    return done


def python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


def cli(*arguments, **options):
    return run(sys.executable, "-m", "vllm_hijack", *arguments, **{"check": False, **options})


def report(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def fresh(function, *args, python=None, **options):
    """Call a module-level function in a new process that starts with `import vllm_hijack`.

    In another `python`, which is a judge's, it starts without that and with its own packages.
    """
    if python:
        options["env"] = {"PYTHONPATH": TESTS, **options.get("env", {})}
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "call.pickle")
        where = (function.__module__, function.__code__.co_filename, function.__name__)
        exchange.write_bytes(pickle.dumps((*where, args)))
        child = Path(__file__).with_name("child.py"), exchange, *["bare"] * bool(python)
        run(python or sys.executable, *child, **options)
        return pickle.loads(exchange.read_bytes())
