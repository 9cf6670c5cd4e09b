"""This is the language that kernels are written in: Python that emits LLVM's instructions as it runs.

A kernel's function runs once, at compile time. Arithmetic on a `Value` emits an instruction, and `loop`,
`spans` and `when` emit control flow. Python's own loops and conditions are unrolled and decided on the spot.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from llvmlite import ir

FLOAT, DOUBLE, INT, INT32, BYTE = ir.FloatType(), ir.DoubleType(), *map(ir.IntType, (64, 32, 8))
POINTER, VOID = ir.PointerType(), ir.VoidType()
CACHE_LINE = 64

Kind = TypeVar("Kind", bound="Array")


class Target(NamedTuple):
    """A target describes the processor that code is compiled for."""

    cpu: str
    features: str
    lanes: int
    """A vector register holds this many floats."""
    registers: int

    @property
    def is_x86(self) -> bool:
        return "+sse2" in self.features


class _Emitter:
    """This holds the function being written. The compiler's lock makes it safe to keep it global."""

    target: Target
    build: ir.IRBuilder
    entry: ir.IRBuilder


code = _Emitter()


@contextmanager
def function(module: ir.Module, name: str, target: Target) -> Iterator["Value"]:
    """Emit a function that returns nothing, and yield its only argument, which is a pointer."""
    made = module.globals.get(name) or ir.Function(module, ir.FunctionType(VOID, [POINTER]), name)
    made.attributes.add("nounwind")
    entry, body = made.append_basic_block(), made.append_basic_block()
    code.target, code.entry, code.build = target, ir.IRBuilder(entry), ir.IRBuilder(body)
    yield Value(made.args[0])
    code.entry.branch(body)
    code.build.ret_void()


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _suffix(kind: ir.Type) -> str:
    return f"v{kind.count}{_suffix(kind.element)}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


class Value:
    """A value is a number, a vector or a pointer at run time. Scalars broadcast against vectors."""

    def __init__(self, llvm: Any) -> None:
        self.llvm, self.type = llvm, llvm.type

    @property
    def is_integer(self) -> bool:
        return isinstance(_element(self.type), ir.IntType)

    def _arithmetic(self, on_integers: str, on_floats: str, other: Any, swap: bool = False) -> "Value":
        left, right = alike(other, self) if swap else alike(self, other)
        if self.is_integer:
            return Value(getattr(code.build, on_integers)(left.llvm, right.llvm))
        return Value(getattr(code.build, on_floats)(left.llvm, right.llvm))

    def _compare(self, sign: str, other: Any) -> "Value":
        left, right = alike(self, other)
        compare = code.build.icmp_signed if self.is_integer else code.build.fcmp_ordered
        return Value(compare(sign, left.llvm, right.llvm))

    __add__ = __radd__ = partialmethod(_arithmetic, "add", "fadd")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "mul", "fmul")
    __sub__ = partialmethod(_arithmetic, "sub", "fsub")
    __rsub__ = partialmethod(_arithmetic, "sub", "fsub", swap=True)
    __truediv__ = __floordiv__ = partialmethod(_arithmetic, "sdiv", "fdiv")
    __rtruediv__ = partialmethod(_arithmetic, "sdiv", "fdiv", swap=True)
    __mod__ = partialmethod(_arithmetic, "srem", "frem")
    __and__ = partialmethod(_arithmetic, "and_", "")
    __or__ = partialmethod(_arithmetic, "or_", "")
    __xor__ = partialmethod(_arithmetic, "xor", "")
    __lshift__ = partialmethod(_arithmetic, "shl", "")
    __rshift__ = partialmethod(_arithmetic, "lshr", "")
    __lt__, __le__ = partialmethod(_compare, "<"), partialmethod(_compare, "<=")
    __gt__, __ge__ = partialmethod(_compare, ">"), partialmethod(_compare, ">=")
    equals, differs_from = partialmethod(_compare, "=="), partialmethod(_compare, "!=")

    def __invert__(self) -> "Value":
        return Value(code.build.not_(self.llvm))

    def __bool__(self) -> bool:
        raise TypeError("a value is not known at compile time; branch on it with `when` or `select`")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> "Value":
        """Let NumPy's functions emit code, so that one formula serves for both arrays and values."""
        return _UFUNCS[ufunc](*operands)

    def convert(self, instruction: str, kind: ir.Type) -> "Value":
        """Apply one of LLVM's casts, such as `zext` or `fptrunc`, to each element."""
        if isinstance(self.type, ir.VectorType):
            kind = ir.VectorType(kind, self.type.count)
        return Value(getattr(code.build, instruction)(self.llvm, kind))

    def lanes(self, indices: range | list[int], second: "Value | None" = None) -> "Value":
        """Pick lanes by number. Those of a `second` vector are numbered after this one's."""
        chosen = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
        return Value(code.build.shuffle_vector(self.llvm, (self if second is None else second).llvm, chosen))

    def sum(self) -> "Value":
        """Add up a vector's lanes, in an order that does not depend on the processor."""
        return self._reduced(Value.__add__)

    def max(self) -> "Value":
        return self._reduced(maximum)

    def _reduced(self, combine: Callable[..., "Value"]) -> "Value":
        if (count := self.type.count) == 1:
            return Value(code.build.extract_element(self.llvm, INT32(0)))
        return combine(self.lanes(range(count // 2)), self.lanes(range(count // 2, count)))._reduced(combine)

    def offset(self, size: Any) -> "Value":
        """Return the pointer that lies `size` bytes after this one."""
        return Value(code.build.gep(self.llvm, [as_type(size, INT).llvm], source_etype=BYTE))

    def load(self, kind: ir.Type) -> "Value":
        return Value(code.build.load(self.llvm, align=1, typ=kind))

    def prefetch(self) -> None:
        arguments = (as_type(each, INT32) for each in (0, 3, 1))  # Read data into every level of the cache.
        call("llvm.prefetch.p0", VOID, self, *arguments)

    def store(self, value: "Value") -> None:
        code.build.store(value.llvm, self.llvm, align=1)


def as_type(value: Any, kind: ir.Type) -> Value:
    """Turn a Python number into a constant of this type, and a scalar into a vector if the type is one."""
    is_vector = isinstance(kind, ir.VectorType)
    if not isinstance(value, Value):
        number = value if isinstance(_element(kind), ir.IntType) else float(value)
        return Value(ir.Constant(kind, [number] * kind.count if is_vector else number))
    if is_vector and not isinstance(value.type, ir.VectorType):
        return vector_of([value]).lanes([0] * kind.count)
    return value


def alike(*values: Any) -> list[Value]:
    kinds = [each.type for each in values if isinstance(each, Value)] or [INT]
    kind = max(kinds, key=lambda each: isinstance(each, ir.VectorType))
    return [as_type(each, kind) for each in values]


def vector_of(values: list[Value]) -> Value:
    vector = ir.Constant(ir.VectorType(values[0].type, len(values)), ir.Undefined)
    for lane, value in enumerate(values):
        vector = code.build.insert_element(vector, value.llvm, INT32(lane))
    return Value(vector)


def call(name: str, returns: ir.Type, *arguments: Value) -> Value:
    """Call one of LLVM's intrinsics, or a function of the C library."""
    module, kind = code.build.module, ir.FunctionType(returns, [each.type for each in arguments])
    callee = module.globals.get(name) or ir.Function(module, kind, name)
    return Value(code.build.call(callee, [each.llvm for each in arguments]))


def intrinsic(name: str, *operands: Any) -> Value:
    first, *others = alike(*operands)
    return call(f"llvm.{name}.{_suffix(first.type)}", first.type, first, *others)


def select(condition: Value, if_true: Any, if_false: Any) -> Value:
    return Value(code.build.select(condition.llvm, *(each.llvm for each in alike(if_true, if_false))))


def maximum(value: Value, least: Any) -> Value:
    """Return the larger of the two. A NaN in `value` is kept, so that divergence shows in the loss."""
    return select(value < least, least, value)


def minimum(value: Value, most: Any) -> Value:
    return select(value > most, most, value)


def multiply_add(left: Any, right: Any, term: Any) -> Value:
    return intrinsic("fmuladd", left, right, term)


# This polynomial is 2^f for f in [-1/2, 1/2], to float32's precision. Its highest coefficient comes first.
_TWO_TO_THE = (0.0013264735, 0.009671516, 0.055507336, 0.24022242, 0.693147, 1.0)
# Adding this rounds a float to a whole number n, and leaves n's biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG2_E = math.log2(math.e)


def exp(x: Value) -> Value:
    """Return e^x in float32, as 2^n 2^f. It is exactly 0 below -88, and x must not exceed 88."""
    x = maximum(x, -88.0)
    rounded = multiply_add(x, _LOG2_E, _ROUNDER)
    fraction, power = multiply_add(x, _LOG2_E, _ROUNDER - rounded), as_type(_TWO_TO_THE[0], x.type)
    for coefficient in _TWO_TO_THE[1:]:
        power = multiply_add(power, fraction, coefficient)
    return power * (rounded.convert("bitcast", INT32) << 23).convert("bitcast", FLOAT)


def tanh(x: Value) -> Value:
    return 1 - 2 / (exp(minimum(2 * x, 80.0)) + 1)


_UFUNCS: dict[np.ufunc, Callable[..., Value]] = {
    np.exp: exp,
    np.tanh: tanh,
    np.log: lambda x: intrinsic("log", x),
    np.sqrt: lambda x: intrinsic("sqrt", x),
    np.maximum: maximum,
}


class Variable:
    """A variable carries a value from one turn of a loop to the next, or out of a branch."""

    def __init__(self, initial: Any, kind: ir.Type | None = None) -> None:
        self._type = kind or alike(initial)[0].type
        self.address = Value(code.entry.alloca(self._type))
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(code.build.load(self.address.llvm, typ=self._type))

    @value.setter
    def value(self, value: Any) -> None:
        code.build.store(as_type(value, self._type).llvm, self.address.llvm)


def when(condition: Value) -> Any:
    """Emit the body of a `with` block so that it runs only if the condition holds."""
    return code.build.if_then(condition.llvm)


def branch(condition: Value) -> Iterator[bool]:
    """Emit the body of a `for` loop twice: with True where the condition holds, and with False elsewhere."""
    with code.build.if_else(condition.llvm) as (then, otherwise):
        with then:
            yield True
        with otherwise:
            yield False


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (code.build.append_basic_block() for _ in range(3))
    code.build.branch(test)
    code.build.position_at_end(test)
    code.build.cbranch(condition().llvm, body, after)
    code.build.position_at_end(body)
    yield
    code.build.branch(test)
    code.build.position_at_end(after)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


class Span(NamedTuple):
    """A span is one vector's worth of consecutive columns."""

    start: Value
    lanes: int
    size: Value | None = None
    """If this is given, only so many of the lanes exist. The others read as 0, and are not written."""

    @property
    def type(self) -> ir.Type:
        return ir.VectorType(FLOAT, self.lanes)

    def below(self, column: Value) -> Value:
        """Return the mask of the lanes that lie before a column."""
        return self._numbers < (column - self.start).convert("trunc", INT32)

    def distances(self, column: Value) -> Value:
        """Return how far each lane lies before a column."""
        return (column - self.start).convert("trunc", INT32) - self._numbers

    @property
    def _numbers(self) -> Value:
        return Value(ir.Constant(ir.VectorType(INT32, self.lanes), list(range(self.lanes))))


def spans(columns: Value, lanes: int | None = None) -> Iterator[Span]:
    """Loop over the columns in whole vectors, then emit the body again for the columns that are left."""
    lanes = lanes or code.target.lanes
    whole = columns & -lanes
    for start in loop(0, whole, lanes):
        yield Span(start, lanes)
    with when(whole < columns):
        yield Span(whole, lanes, columns - whole)


class Array:
    """An array is a kernel's view of a NumPy matrix. A vector is one row, and is indexed by column.

    Indexing with a `Span` reads or writes a vector, for which the columns must be contiguous. A kernel that
    is passed None for an array finds `given` false.
    """

    WORDS = 5
    dtype: ClassVar[type[np.generic]]
    element: ClassVar[ir.Type]

    def __init__(self, words: Value) -> None:
        self.address = words.load(POINTER)
        self.given = words.load(INT).differs_from(0)
        self.rows, self.columns, self.row_stride, self.column_stride = (
            words.offset(8 * word).load(INT) for word in range(1, self.WORDS)
        )

    @classmethod
    def on_stack(cls, size: int) -> Self:
        """Return a vector of so many numbers, as scratch space."""
        local = object.__new__(cls)
        local.address = Value(code.entry.alloca(ir.ArrayType(cls.element, size)))
        local.address.llvm.type = local.address.type = POINTER
        local.columns = as_type(size, INT)
        local.column_stride = as_type(np.dtype(cls.dtype).itemsize, INT)
        local.row_stride = as_type(0, INT)
        return local

    def part(self, row: Any, rows: Any, column: Any = 0, columns: Any = None) -> Self:
        """Return a view of so many rows and columns from a given place. By default it has all columns."""
        view = copy.copy(self)
        view.address, view.rows = self._locate((row, column))[0], as_type(rows, INT)
        view.columns = self.columns if columns is None else as_type(columns, INT)
        return view

    def transposed(self) -> Self:
        view = copy.copy(self)
        view.rows, view.columns = self.columns, self.rows
        view.row_stride, view.column_stride = self.column_stride, self.row_stride
        return view

    @property
    def location(self) -> Value:
        return self.address.convert("ptrtoint", INT)

    def _locate(self, index: Any) -> tuple[Value, Span | None]:
        row, column = index if type(index) is tuple else (0, index)
        start = self.address.offset(self.row_stride * row)
        if isinstance(column, Span):
            return start.offset(column.start * np.dtype(self.dtype).itemsize), column
        return start.offset(self.column_stride * column), None

    def __getitem__(self, index: Any) -> Value:
        pointer, span = self._locate(index)
        if span is None or span.size is None:
            return pointer.load(span.type if span else self.element)
        name, mask = f"llvm.masked.load.{_suffix(span.type)}.p0", span.below(span.start + span.size)
        return call(name, span.type, pointer, as_type(1, INT32), mask, as_type(0, span.type))

    def __setitem__(self, index: Any, value: Any) -> None:
        pointer, span = self._locate(index)
        value = as_type(value, span.type if span else self.element)
        if span is None or span.size is None:
            pointer.store(value)
        elif "+avx512f" in code.target.features:
            name, mask = f"llvm.masked.store.{_suffix(span.type)}.p0", span.below(span.start + span.size)
            call(name, VOID, value, pointer, as_type(1, INT32), mask)
        else:
            _store_in_pieces(pointer, value, span.size)

    def broadcast(self, row: Value, span: Span) -> Value:
        """Read a span of a row. If the array has one number for each row, every lane gets that number."""
        result = Variable(0, span.type)
        for is_constant in branch(self.column_stride.equals(0)):
            result.value = self[row, 0] if is_constant else self[row, span]
        return result.value

    def prefetch(self, row: Any, column: Any) -> None:
        self._locate((row, column))[0].prefetch()

    def prefetch_row(self, row: Value) -> None:
        with when(self.given):
            for column in loop(0, self.columns + (CACHE_LINE // 4 - 1), CACHE_LINE // 4):
                self.prefetch(row, column)


def _store_in_pieces(pointer: Value, vector: Value, size: Value) -> None:
    """Store the first `size` lanes by halves, because AVX2's masked store is very slow on AMD processors."""
    lanes = vector.type.count
    with when((size & lanes).differs_from(0)):
        pointer.store(vector)
    while lanes := lanes // 2:
        wanted, low = (size & lanes).differs_from(0), vector.lanes(range(lanes))
        with when(wanted):
            pointer.store(low)
        pointer = pointer.offset((size & lanes) * 4)
        vector = select(wanted, vector.lanes(range(lanes, 2 * lanes)), low)


class Floats(Array):
    dtype, element = np.float32, FLOAT


class Doubles(Array):
    dtype, element = np.float64, DOUBLE


class Integers(Array):
    dtype, element = np.int64, INT


class Bytes(Array):
    dtype, element = np.uint8, BYTE


class Words(Array):
    """Word ids are stored in 32 bits, and are read as 64."""

    dtype, element = np.int32, INT32

    def __getitem__(self, index: Any) -> Value:
        return super().__getitem__(index).convert("sext", INT)

    def place_of(self, word: Value, span: Span) -> Value:
        """Return the first lane of a span that holds the word. It is past the span's size if none does."""
        lanes, bits = super().__getitem__(span).convert("bitcast", INT32), ir.IntType(span.lanes)
        mask = Value(code.build.bitcast(lanes.equals(word.convert("trunc", INT32)).llvm, bits))
        return call(f"llvm.cttz.i{span.lanes}", bits, mask, as_type(0, ir.IntType(1))).convert("zext", INT)


class Arrays(Integers):
    """A kernel is passed a list of arrays as this, which has a row that describes each."""

    def item(self, kind: type[Kind], number: Any) -> Kind:
        """Return one of the arrays, which must be a contiguous vector."""
        vector = kind(self.address.offset(self.row_stride * number))
        vector.column_stride = as_type(np.dtype(kind.dtype).itemsize, INT)
        return vector
