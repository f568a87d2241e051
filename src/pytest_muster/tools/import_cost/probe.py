"""Runs one statement in a new interpreter, and writes down what it took.

Its source is passed to `python -c`. It uses only what every interpreter has loaded by then, since
any other module would look free to the statement. The argument is a folder that holds the request.
"""

import _thread
import marshal
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Tracer:
    """Notes each import as [name, its importer's position, seconds, pages, whether it worked]."""

    def __init__(self, cuda_started: "Callable[[], bool] | None") -> None:
        self.imports: list[list[Any]] = []
        self.cuda_chain: list[str] | None = None
        self._cuda_started = cuda_started
        self._stacks: dict[int, list[int]] = {}
        self._lock = _thread.allocate_lock()
        self._statm = os.open("/proc/self/statm", os.O_RDONLY) if sys.platform == "linux" else -1
        # Both `import` and `importlib.import_module` come through here. `-X importtime` misses
        # the second, and a finder would have to replace each module's loader.
        machinery: Any = sys.modules["_frozen_importlib"]
        self._load, machinery._find_and_load = machinery._find_and_load, self._traced

    def _traced(self, name: str, *rest: object) -> object:
        if name in sys.modules:
            return self._load(name, *rest)
        stack = self._stacks.setdefault(_thread.get_ident(), [])
        self.check_cuda(stack)
        entry: list[Any] = [str(name), stack[-1] if stack else -1, 0.0, 0, False]
        with self._lock:
            stack.append(len(self.imports))
            self.imports.append(entry)
        pages, began = self._pages(), _clock()
        try:
            module = self._load(name, *rest)
            entry[4] = True
            return module
        finally:
            entry[2:4] = _clock() - began, self._pages() - pages
            self.check_cuda(stack)
            stack.pop()

    def check_cuda(self, stack: list[int]) -> None:
        if self._cuda_started and self.cuda_chain is None and self._cuda_started():
            self.cuda_chain = [self.imports[position][0] for position in stack]

    def _pages(self) -> int:
        try:
            return int(os.pread(self._statm, 128, 0).split()[1])
        except (OSError, ValueError, IndexError):  # Only Linux has it, and code may close it.
            return 0


_clock = time.perf_counter


def peak_memory() -> int:
    if sys.platform != "linux":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    # On Linux, ru_maxrss starts at the peak of the process that started this one.
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(b"VmHWM:"))


def describe(error: BaseException) -> str:
    import traceback

    ours = ('  File "<string>"', '  File "<frozen importlib')
    return "".join(part for part in traceback.format_exception(error) if not part.startswith(ours))


def has_cuda_driver() -> bool:
    import ctypes

    try:
        return sys.platform == "linux" and bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def main() -> None:
    folder, pid = sys.argv.pop(), os.getpid()
    with open(f"{folder}/request", "rb") as file:
        statement, path, cuda_source = marshal.load(file)
    cuda: dict[str, Any] = {}
    if cuda_source:
        # A file in the current folder could hide a standard module.
        sys.path, usual = [entry for entry in sys.path if entry], sys.path
        exec(cuda_source, cuda)
        sys.path = usual
    if path is not None:
        sys.path[:] = path
    code = compile(statement, "<statement>", "exec")
    tracer = Tracer(cuda.get("driver_started"))
    result: dict[str, object]
    try:
        began = _clock()
        exec(code, {"__name__": "__main__"})
        result = {"seconds": _clock() - began, "peak": peak_memory()}
        result["modules"] = [str(name) for name, it in list(sys.modules.items()) if it is not None]
        tracer.check_cuda([])
        result |= {"imports": tracer.imports[:], "cuda_chain": tracer.cuda_chain}
        result["has_cuda_driver"] = bool(cuda) and has_cuda_driver()
    except BaseException as error:
        result = {"error": describe(error)}
    if os.getpid() == pid:  # A child that the statement forked must not write the result.
        with open(f"{folder}/result", "wb") as out:
            marshal.dump(result, out)
        # Exit handlers get 5 s to remove temporary files. Threads are not waited for.
        sys.modules["_signal"].alarm(5)
        __import__("atexit")._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    main()
