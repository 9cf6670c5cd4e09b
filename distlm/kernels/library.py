"""The library compiles every kernel for this processor, keeps the result on disk, and calls into it."""

import ctypes
import hashlib
import importlib
import inspect
import logging
import os
import pkgutil
import tempfile
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding, ir

from distlm.forks import shared_state
from distlm.kernels import language
from distlm.kernels.language import Array, Target

log = logging.getLogger(__name__)

KERNELS: dict[str, "Kernel"] = {}
recording: ContextVar[Callable[[array, list[Any]], None] | None] = ContextVar("recording", default=None)
"""While this is set, it is given each call's words, and the arrays they point to, and the call is not run."""

_FOLDER = Path(__file__).parent
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # ctypes releases the interpreter's lock during such a call.


class Kernel:
    """A kernel takes arrays of at most two dimensions, and writes its results into the first of them.

    Trailing arguments may be left out, and a Python number stands for an array that holds only it. Shapes
    are not checked, so a caller's mistake shows only when the `reference` is given the same arguments.
    """

    def __init__(
        self, name: str, kinds: Sequence[type[Array]], emit: Callable[..., None], reference: Any
    ) -> None:
        self.name, self.kinds, self.emit, self.reference = name, kinds, emit, reference
        KERNELS[name] = self

    def __call__(self, *arguments: Any) -> None:
        words, arrays = self._packed(arguments)
        if record := recording.get():
            record(words, arrays)
        else:
            load().entries[self.name][1](words.buffer_info()[0] + 16)

    def bound_to(self, *arguments: Any) -> Callable[[], None]:
        """Return a call on whatever the arrays then hold, which costs a small fraction of a plain call."""
        words, arrays = self._packed(arguments)
        call = partial(load().entries[self.name][1], ctypes.c_void_p(words.buffer_info()[0] + 16))
        call.__dict__["kept_alive"] = words, arrays, arguments
        return call

    def _packed(self, arguments: Sequence[Any]) -> tuple[array, list[Any]]:
        arrays = [_as_array(each, kind) for kind, each in zip(self.kinds, arguments, strict=False)]
        words = array("q", [load().entries[self.name][0], len(self.kinds) * Array.WORDS])
        for kind, each in zip_longest(self.kinds, arrays):
            if each is not None and each.dtype != kind.dtype:
                raise TypeError(f"a kernel was given {each.dtype} for {kind.__name__}")
            words.extend(_describe(each))
        return words, arrays

    def emit_call(self, *arrays: Array) -> None:
        """Call this kernel from inside another, which can work out the arrays' shapes at run time."""
        count = len(self.kinds) * Array.WORDS
        words = language.Value(language.code.entry.alloca(ir.ArrayType(language.INT, count)))
        words.llvm.type = words.type = language.POINTER
        values = [
            value
            for each in arrays
            for value in (each.address, each.rows, each.columns, each.row_stride, each.column_stride)
        ]
        for at in range(count):
            words.offset(8 * at).store(values[at] if at < len(values) else language.as_type(0, language.INT))
        language.call(f"distlm_{self.name}", language.VOID, words)


def _as_array(argument: Any, kind: type[Array]) -> np.ndarray | None:
    if isinstance(argument, list):
        return np.array(list(map(_describe, argument)), np.int64).reshape(-1, Array.WORDS)
    return np.array(argument, kind.dtype) if isinstance(argument, int | float) else argument


def _describe(values: np.ndarray | None) -> tuple[int, ...]:
    """Return an array's address, shape and strides. A dimension of 1 gets a stride of 0, to broadcast."""
    if values is None:
        return (0,) * Array.WORDS
    rows, columns = (1, 1, *values.shape)[-2:]
    row_stride, column_stride = (0, 0, *values.strides)[-2:]
    return values.ctypes.data, rows, columns, row_stride * (rows > 1), column_stride * (columns > 1)


def kernel(reference: Callable[..., None]) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel that must compute what `reference` does. Its annotations give the arrays' types."""

    def declare(emit: Callable[..., None]) -> Kernel:
        kinds = [each.annotation for each in inspect.signature(emit).parameters.values()]
        return Kernel(emit.__name__, kinds, emit, reference)

    return declare


@cache
def host() -> Target:
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system.
        features = ""
    lanes = 16 if "+avx512f" in features else 8 if "+avx" in features.split(",") else 4
    registers = 16 if lanes < 16 and "sse" in features else 32
    return Target(binding.get_host_cpu_name(), features, lanes, registers)


class Library:
    """A library holds the machine code of every kernel for one target."""

    def __init__(self, target: Target) -> None:
        for module in pkgutil.iter_modules([str(_FOLDER)]):
            importlib.import_module(f"{__package__}.{module.name}")
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(target))
        engine.add_object_file(binding.ObjectFileRef.from_data(_cached(target)))
        engine.finalize_object()
        addresses = {name: engine.get_function_address(f"distlm_{name}") for name in KERNELS}
        self.entries = {name: (address, _ENTRY(address)) for name, address in addresses.items()}
        engine.detach()  # The code is never freed, because sleeping threads are inside it until the exit.


_loaded: Library | None = None


def load() -> Library:
    """Return the library for this processor, which is compiled only if no process has done so before."""
    global _loaded
    if _loaded is None:
        with shared_state:
            _loaded = _loaded or Library(host())
    return _loaded


def is_compiled() -> bool:
    """Return whether `load` will find the kernels without compiling them."""
    return _loaded is not None or os.path.exists(_cache_file(host()))


def _cache_file(target: Target) -> Path:
    """Return a file that is named after all that the object code depends on."""
    sources = (path.read_bytes() for path in sorted(_FOLDER.glob("*.py")))
    about = repr((target, binding.get_process_triple(), llvmlite.__version__, *sources))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distlm")
    return folder / f"kernels-{hashlib.sha256(about.encode()).hexdigest()[:24]}"


def _cached(target: Target) -> bytes:
    """Return the object code. Its file starts with a checksum, because LLVM crashes on damaged code."""
    path = _cache_file(target)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]

    log.info("compiling the kernels for this processor, which takes a few seconds the first time")
    compiled = compile_kernels(target)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            Path(drafts, path.name).write_bytes(hashlib.sha256(compiled).digest() + compiled)
            Path(drafts, path.name).replace(path)
    except OSError as error:
        cure = "set XDG_CACHE_HOME to a folder that you can write"
        log.warning("the compiled kernels cannot be kept in %s (%s); %s", path.parent, error.strerror, cure)
    return compiled


def compile_kernels(target: Target) -> bytes:
    source, machine = ir.Module(), _machine(target)
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    for name, each in KERNELS.items():
        with language.function(source, f"distlm_{name}", target) as words:
            each.emit(*(kind(words.offset(8 * Array.WORDS * at)) for at, kind in enumerate(each.kinds)))
    module = binding.parse_assembly(str(source))
    module.verify()
    # The kernels are vectorised and unrolled by hand, and letting LLVM try again only takes time.
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _machine(target: Target) -> Any:
    family = binding.Target.from_triple(binding.get_process_triple())
    return family.create_target_machine(target.cpu, target.features, opt=2, jit=True)
