"""A vector type for Numba, which LLVM keeps in the processor's registers.

Plain loops leave their sums in memory, and take nearly twice as long. Vectors have Python's
operators, and a number beside one stands for a vector that is filled with it. A place in an array
is always counted in elements from its start, whatever its shape. `NUMBA_BOUNDSCHECK=1` checks
those.
"""

from __future__ import annotations

import operator
import platform
from typing import Any, Callable, Sequence, TypeVar, cast

import numpy as np
from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from hvd_rasa.kernels import draws

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8
# A wide vector takes four registers, which is enough independent work to hide their latency.
TILE = 4 * LANES

# What a kernel's parameters are annotated with. Those that it writes to say so.
Floats = np.ndarray
Doubles = np.ndarray
Rows = np.ndarray
Tiles = np.ndarray
Indices = np.ndarray
IndexRows = np.ndarray
Offsets = np.ndarray
Slots = np.ndarray
Bytes = np.ndarray
OutFloats = np.ndarray
OutDoubles = np.ndarray
OutRows = np.ndarray
OutTiles = np.ndarray
OutIndices = np.ndarray
OutOffsets = np.ndarray
OutSlots = np.ndarray
OutBytes = np.ndarray
TYPES: dict[str, types.Type] = {"int": types.intp, "float": types.float32, "bool": types.boolean}
for _name, _kind, _axes in [
    ("Floats", types.float32, 1),
    ("Doubles", types.float64, 1),
    ("Rows", types.float32, 2),
    ("Tiles", types.float32, 3),
    ("Indices", types.int64, 1),
    ("IndexRows", types.int32, 2),
    ("Offsets", types.int32, 1),
    ("Slots", types.uint32, 1),
    ("Bytes", types.uint8, 1),
]:
    TYPES[_name] = types.Array(_kind, _axes, "C", readonly=True)
    TYPES[f"Out{_name}"] = types.Array(_kind, _axes, "C")

# No kernel allocates, so none needs Numba's reference counts. A division by zero gives infinity.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
Function = TypeVar("Function", bound=Callable[..., object])
Vector = Any  # In a kernel. Python never holds one.
_INT, _FUSED = ir.IntType(32), ("contract",)
_ELEMENTS = {types.float32: ir.FloatType(), types.uint32: _INT, types.boolean: ir.IntType(1)}


def inlined(function: Function) -> Function:
    """For a part of a kernel, which Python does not call."""
    return cast(Function, njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function))


class _VectorType(types.Type):
    def __init__(self, element: types.Type, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")

    @property
    def in_llvm(self) -> ir.VectorType:
        return ir.VectorType(_ELEMENTS[self.element], self.lanes)


@register_model(_VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: object, kind: _VectorType) -> None:
        super().__init__(manager, kind, kind.in_llvm)


class _Code:
    """Emits the instructions of one call. Its arguments are addressed by number."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        self.kinds, self.result, self.values = signature.args, signature.return_type, values

    def number(self, argument: int, kind: types.Type = types.intp) -> ir.Value:
        return self.context.cast(self.builder, self.values[argument], self.kinds[argument], kind)

    def vector(self, argument: int, kind: _VectorType) -> ir.Value:
        if isinstance(self.kinds[argument], _VectorType):
            return self.values[argument]
        return self.fill(self.number(argument, kind.element), kind.lanes)

    def fill(self, number: ir.Value, lanes: int) -> ir.Value:
        one = self.builder.insert_element(ir.VectorType(number.type, 1)(None), number, _INT(0))
        return self.pick(one, one, [0] * lanes)

    def pick(self, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INT, len(lanes))(list(lanes)))

    def call(self, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, values)

    def address(self, array: int, at: ir.Value, kind: ir.Type, count: ir.Value | int) -> ir.Value:
        """Of `count` elements."""
        builder = self.builder
        fields = self.context.make_array(self.kinds[array])(
            self.context, builder, self.values[array]
        )
        if config.BOUNDSCHECK:
            count = at.type(count) if isinstance(count, int) else count
            with builder.if_then(builder.icmp_signed(">", count, at.type(0))):
                for place in (at, builder.sub(builder.add(at, count), at.type(1))):
                    cgutils.do_boundscheck(self.context, builder, place, fields.nitems)
        return builder.bitcast(builder.gep(fields.data, [at]), kind.as_pointer())

    def masked(self, array: int, at: ir.Value, count: ir.Value, value: ir.Value = None) -> ir.Value:
        """Stores the first `count` lanes of `value`, or with no value loads as many."""
        builder, element = self.builder, self.kinds[array].dtype
        kind, lanes = _VectorType(element, LANES).in_llvm, at.type(LANES)
        count = builder.select(builder.icmp_signed("<", count, lanes), count, lanes)
        limit = self.fill(builder.trunc(count, _INT), LANES)
        mask = builder.icmp_signed("<", limit.type(list(range(LANES))), limit)
        place = self.address(array, at, kind, count), _INT(4), mask
        suffix = f"v{LANES}{'f' if element == types.float32 else 'i'}32.p0"
        if value is None:
            return self.call(f"masked.load.{suffix}", kind, *place, kind(None))
        return self.call(f"masked.store.{suffix}", ir.VoidType(), value, *place)

    def folded(self, value: ir.Value, lanes: int, join: Callable[..., ir.Value]) -> ir.Value:
        while (count := value.type.count) > lanes:
            halves = range(count // 2), range(count // 2, count)
            value = join(*(self.pick(value, value, half) for half in halves))
        return value

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fadd(a, b, flags=_FUSED)

    def larger(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def products(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Those of all lanes, added up to one register's."""
        total = None
        for first in range(0, a.type.count, LANES):
            parts = (self.pick(x, x, range(first, first + LANES)) for x in (a, b))
            product = self.builder.fmul(*parts, flags=_FUSED)
            total = product if total is None else self.add(total, product)
        return total


def _primitive(result: Callable[..., types.Type]) -> Callable[[Callable[[_Code], Any]], Any]:
    """Makes a function for kernels. `result` takes the types of its arguments."""

    def define(emit: Callable[[_Code], Any]) -> Any:
        def function(*arguments: object) -> None:
            raise NotImplementedError

        function.__name__ = function.__qualname__ = emit.__name__
        type_callable(function)(lambda context: result)
        lower_builtin(function, types.VarArg(types.Any))(
            lambda *call: emit(_Code(*call)) or call[0].get_dummy_value()
        )
        return function

    return define


def _widest(*kinds: types.Type) -> _VectorType | None:
    return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)


def _define_operator(function: Callable[..., object], on_floats: str, on_bits: str) -> None:
    compares = on_floats in ("<", ">=")

    def result(a: types.Type, b: types.Type) -> types.Type | None:
        kind = _widest(a, b)
        return _VectorType(types.boolean, kind.lanes) if kind and compares else kind

    def emit(*call: Any) -> ir.Value:
        code = _Code(*call)
        builder, kind = code.builder, _widest(*code.kinds)
        assert kind
        a, b = code.vector(0, kind), code.vector(1, kind)
        if kind.element != types.float32:
            return (
                builder.icmp_unsigned(on_bits, a, b)
                if compares
                else getattr(builder, on_bits)(a, b)
            )
        if compares:
            return builder.fcmp_ordered(on_floats, a, b)
        return getattr(builder, on_floats)(a, b, flags=_FUSED)

    type_callable(function)(lambda context: result)
    for pair in (
        (_VectorType, _VectorType),
        (_VectorType, types.Number),
        (types.Number, _VectorType),
    ):
        lower_builtin(function, *pair)(emit)


for _names, _on_floats, _on_bits in [
    ("add iadd", "fadd", "add"),
    ("sub isub", "fsub", "sub"),
    ("mul imul", "fmul", "mul"),
    ("truediv", "fdiv", ""),
    ("xor", "", "xor"),
    ("and_", "", "and_"),
    ("rshift", "", "lshr"),
    ("lt", "<", "<"),
    ("ge", ">=", ">="),
]:
    for _name in _names.split():
        _define_operator(getattr(operator, _name), _on_floats, _on_bits)


def _load(code: _Code) -> ir.Value:
    place = code.address(0, code.number(1), code.result.in_llvm, code.result.lanes)
    return code.builder.load(place, align=4)


def _filled(code: _Code) -> ir.Value:
    return code.vector(0, code.result)


load = _primitive(lambda array, at: _VectorType(array.dtype, LANES))(_load)
load_wide = _primitive(lambda array, at: _VectorType(array.dtype, TILE))(_load)
filled = _primitive(lambda number: _VectorType(types.float32, LANES))(_filled)
filled_wide = _primitive(lambda number: _VectorType(types.float32, TILE))(_filled)


@_primitive(lambda array, at: array.dtype if array.dtype == types.float32 else types.intp)
def item(code: _Code) -> ir.Value:
    """One number. Indexing would first test for a negative place."""
    element = code.kinds[0].dtype
    place = code.address(0, code.number(1), code.context.get_data_type(element), 1)
    return code.context.cast(code.builder, code.builder.load(place), element, code.result)


@_primitive(lambda array, at, vector: types.none)
def store(code: _Code) -> None:
    vector = code.values[2]
    code.builder.store(vector, code.address(0, code.number(1), vector.type, vector.type.count), 4)


@_primitive(lambda array, at, count: _VectorType(array.dtype, LANES))
def load_some(code: _Code) -> ir.Value:
    """At most `count` lanes, and zeros for the rest."""
    return code.masked(0, code.number(1), code.number(2))


@_primitive(lambda array, at, count, vector: types.none)
def store_some(code: _Code) -> None:
    at, count, vector = code.number(1), code.number(2), code.values[3]
    # Some processors are slow to store with a mask.
    with code.builder.if_else(code.builder.icmp_signed(">=", count, at.type(LANES))) as (
        whole,
        part,
    ):
        with whole:
            code.builder.store(vector, code.address(0, at, vector.type, LANES), 4)
        with part:
            code.masked(0, at, count, vector)


def _prefetch(code: _Code, size: int, nearness: int) -> None:
    start = code.address(0, code.number(1), ir.IntType(8), 0)
    for line in range(0, size, 64):
        place = code.builder.gep(start, [_INT(line)])
        code.call("prefetch.p0", ir.VoidType(), place, _INT(0), _INT(nearness), _INT(1))


@_primitive(lambda array, at: types.none)
def prefetch_wide(code: _Code) -> None:
    """Into the L1 cache. Like the next, it may be given a place past the array's end."""
    _prefetch(code, 4 * TILE, 3)


@_primitive(lambda array, at: types.none)
def prefetch_for_later(code: _Code) -> None:
    """One line, into the L2 cache."""
    _prefetch(code, 64, 2)


@_primitive(lambda condition, a, b: _VectorType(types.float32, condition.lanes))
def where(code: _Code) -> ir.Value:
    return code.builder.select(code.values[0], *(code.vector(x, code.result) for x in (1, 2)))


@_primitive(lambda a, b: _widest(a, b))
def maximum(code: _Code) -> ir.Value:
    """The second, where either is NaN."""
    return code.larger(code.vector(0, code.result), code.vector(1, code.result))


@_primitive(lambda vector: vector)
def sqrt(code: _Code) -> ir.Value:
    return code.call(f"sqrt.v{code.result.lanes}f32", code.result.in_llvm, code.values[0])


@_primitive(lambda vector: types.float32)
def total(code: _Code) -> ir.Value:
    return code.builder.extract_element(code.folded(code.values[0], 1, code.add), _INT(0))


@_primitive(lambda vector: types.float32)
def largest(code: _Code) -> ir.Value:
    return code.builder.extract_element(code.folded(code.values[0], 1, code.larger), _INT(0))


@_primitive(lambda a, b: _VectorType(types.float32, LANES))
def _products(code: _Code) -> ir.Value:
    return code.products(*code.values)


@_primitive(lambda array, at, common, a, b, c, d: types.none)
def add_four_dots(code: _Code) -> None:
    """Adds up four vectors together, which takes far fewer shuffles than adding up each."""

    def interleaved(a: ir.Value, b: ir.Value, run: int) -> ir.Value:
        """Halves the lanes that hold each sum. No lane leaves its group of four."""
        picks = [
            [group + side + lane for group in range(0, LANES, 4) for side, lane in places]
            for places in (
                ([(0, 0), (LANES, 0), (0, 1), (LANES, 1)], [(0, 2), (LANES, 2), (0, 3), (LANES, 3)])
                if run == 1
                else (
                    [(0, 0), (0, 1), (LANES, 0), (LANES, 1)],
                    [(0, 2), (0, 3), (LANES, 2), (LANES, 3)],
                )
            )
        ]
        return code.add(*(code.pick(a, b, lanes) for lanes in picks))

    a, b, c, d = (code.products(code.values[2], other) for other in code.values[3:])
    sums = code.folded(interleaved(interleaved(a, b, 1), interleaved(c, d, 1), 2), 4, code.add)
    place = code.address(0, code.number(1), sums.type, 4)
    code.builder.store(code.add(code.builder.load(place, align=4), sums), place, 4)


@_primitive(lambda source, at, step, height, width, target, to, stride, rows, columns: types.none)
def transpose(code: _Code) -> None:
    """One square of `LANES`. Its rows are `step` apart in `source`, which has `height` x `width`
    of it. The rest counts as zeros. Likewise, `rows` x `columns` are written to `target`."""
    builder, kind = code.builder, ir.VectorType(ir.FloatType(), LANES)
    low = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    high = [lane + LANES // 2 for lane in low]

    def move(array: int, row: int, is_whole: bool, value: ir.Value = None) -> ir.Value:
        at, step, height, width = (code.number(array + x) for x in (1, 2, 3, 4))
        at = builder.add(at, builder.mul(step, at.type(row)))
        if not is_whole:
            count = builder.select(
                builder.icmp_signed(">", height, at.type(row)), width, at.type(0)
            )
            return code.masked(array, at, count, value)
        place = code.address(array, at, kind, LANES)
        return builder.load(place, align=4) if value is None else builder.store(value, place, 4)

    is_inside = cgutils.true_bit
    for size in map(code.number, (3, 4, 8, 9)):
        is_inside = builder.and_(is_inside, builder.icmp_signed(">=", size, size.type(LANES)))
    with builder.if_else(is_inside) as branches:
        for branch, is_whole in zip(branches, (True, False)):
            with branch:
                square = [move(0, row, is_whole) for row in range(LANES)]
                for _ in range(LANES.bit_length() - 1):
                    pairs = zip(square, square[LANES // 2 :])
                    square = [code.pick(a, b, lanes) for a, b in pairs for lanes in (low, high)]
                for row, value in enumerate(square):
                    move(5, row, is_whole, value)


@_primitive(lambda: _VectorType(types.uint32, LANES))
def lane_numbers(code: _Code) -> ir.Value:
    return code.result.in_llvm(list(range(LANES)))


@_primitive(lambda vector: vector)
def _rounded(code: _Code) -> ir.Value:
    return code.call(f"rint.v{code.result.lanes}f32", code.result.in_llvm, code.values[0])


@_primitive(lambda vector: vector)
def _power_of_two(code: _Code) -> ir.Value:
    """For whole numbers from -126 to 127."""
    builder, lanes = code.builder, code.result.lanes
    whole = builder.fptosi(code.values[0], ir.VectorType(_INT, lanes))
    bits = builder.shl(builder.add(whole, code.fill(_INT(127), lanes)), code.fill(_INT(23), lanes))
    return builder.bitcast(bits, code.result.in_llvm)


@_primitive(lambda mode: types.intp)
def swap_float_mode(code: _Code) -> ir.Value:
    """Sets x86's control register to `mode`, and returns what it was."""
    if platform.machine() != "x86_64":
        return code.number(0)
    room = cgutils.alloca_once(code.builder, _INT)
    place = code.builder.bitcast(room, cgutils.voidptr_t)
    code.call("x86.sse.stmxcsr", ir.VoidType(), place)
    before = code.builder.zext(code.builder.load(room), cgutils.intp_t)
    code.builder.store(code.number(0, types.uint32), room)
    code.call("x86.sse.ldmxcsr", ir.VoidType(), place)
    return before


@inlined
def exp(x: Vector) -> Vector:
    """For x <= 0: a power of two, times a Taylor series on the rest."""
    x = maximum(-87.0, x)
    whole = _rounded(x * 1.44269504)
    r = x - whole * 0.693359375 + whole * 2.12194440e-4
    series = (((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5
    return ((series * r + 1) * r + 1) * _power_of_two(whole)


@inlined
def dot(a: Vector, b: Vector) -> float:
    return total(_products(a, b))


@inlined
def dot_at(a: Rows, at: int, b: Rows, start: int, count: int) -> float:
    sums, wide = filled(0), count & -TILE
    for done in range(0, wide, TILE):
        sums += _products(load_wide(a, at + done), load_wide(b, start + done))
    for done in range(wide, count, LANES):
        sums += load_some(a, at + done, count - done) * load_some(b, start + done, count - done)
    return total(sums)


@inlined
def add_scaled(to: OutRows, at: int, factor: float, source: Rows, start: int, count: int) -> None:
    wide = count & -TILE
    for done in range(0, wide, TILE):
        store(to, at + done, load_wide(to, at + done) + factor * load_wide(source, start + done))
    for done in range(wide, count, LANES):
        added = factor * load_some(source, start + done, count - done)
        store_some(to, at + done, count - done, load_some(to, at + done, count - done) + added)


mixed = inlined(draws.mixed)
