"""Kernels on plain rows, float[tokens][features]: sparse features, gathers and similarities.

A sparse matrix comes as the `starts`, `columns` and `values` of SciPy's CSR format.
"""

from __future__ import annotations

from hvd_rasa.kernels.compiler import kernel
from hvd_rasa.kernels.draws import GOLDEN
from hvd_rasa.kernels.vectors import (
    LANES,
    Floats,
    Indices,
    Offsets,
    OutFloats,
    OutIndices,
    OutOffsets,
    OutRows,
    Rows,
    add_scaled,
    dot_at,
    inlined,
    item,
    lane_numbers,
    load_some,
    mixed,
    store_some,
    where,
)


@kernel
def add_rows(x: Rows, sources: Indices, y: OutRows, targets: Indices) -> None:
    """y[targets] += x[sources], where neither is negative."""
    width = x.shape[1]
    for k in range(len(sources)):
        source, target = item(sources, k), item(targets, k)
        if source >= 0 and target >= 0:
            add_scaled(y, target * width, 1.0, x, source * width, width)


@inlined
def _is_kept(slot: int, column: int, key: int, threshold: int) -> bool:
    return mixed(mixed(slot * GOLDEN + key) + column * GOLDEN) >= threshold


@kernel
def look_up(
    starts: Indices,
    columns: Offsets,
    values: Floats,
    ids: Indices,
    slots: Indices,
    key: int,
    threshold: int,
    table: Rows,
    y: OutRows,
) -> None:
    """Adds to `y` the product of the rows `ids[slots]` and the first columns of `table`.

    Entries whose draw is below `threshold` are left out.
    """
    width, stride = y.shape[1], table.shape[1]
    for row in range(len(slots)):
        slot = item(slots, row)
        for entry in range(item(starts, item(ids, slot)), item(starts, item(ids, slot) + 1)):
            column = item(columns, entry)
            if _is_kept(slot, column, key, threshold):
                add_scaled(y, row * width, item(values, entry), table, column * stride, width)


@kernel
def drop_out(x: OutRows, slots: Indices, key: int, threshold: int, factor: float) -> None:
    width = x.shape[1]
    for row in range(len(slots)):
        bits = mixed(item(slots, row) * GOLDEN + key)
        for f in range(0, width, LANES):
            kept = where(mixed((lane_numbers() + f) * GOLDEN + bits) >= threshold, factor, 0)
            at = row * width + f
            store_some(x, at, width - f, load_some(x, at, width - f) * kept)


@kernel
def find_columns(
    starts: Indices,
    columns: Offsets,
    ids: Indices,
    places: OutOffsets,
    found: OutIndices,
    count: int,
) -> int:
    """Appends to the `count` that are `found` each new column of the rows `ids`.

    `places` says where each column is in `found`, or is negative. Returns the new count.
    """
    for row in ids:
        for entry in range(item(starts, row), item(starts, row + 1)):
            column = item(columns, entry)
            if item(places, column) < 0:
                places[column], found[count] = count, column
                count += 1
    return count


@kernel
def look_up_gradient(
    starts: Indices,
    columns: Offsets,
    values: Floats,
    ids: Indices,
    key: int,
    threshold: int,
    dy: Rows,
    places: Offsets,
    gradient: OutRows,
) -> None:
    """`dy` has a row for each of `ids`. A column's gradient is added at its place."""
    width = dy.shape[1]
    for slot in range(len(ids)):
        for entry in range(item(starts, item(ids, slot)), item(starts, item(ids, slot) + 1)):
            column = item(columns, entry)
            if _is_kept(slot, column, key, threshold):
                at = item(places, column) * width
                add_scaled(gradient, at, item(values, entry), dy, slot * width, width)


@kernel
def similarities(x: Rows, left: Indices, right: Indices, y: OutFloats) -> None:
    """The product of each pair of rows, or zero where `right` is negative."""
    width = x.shape[1]
    for pair in range(len(y)):
        a, b = item(left, pair), item(right, pair)
        y[pair] = dot_at(x, a * width, x, b * width, width) if b >= 0 else 0


@kernel
def similarities_gradient(x: Rows, left: Indices, right: Indices, dy: Floats, dx: OutRows) -> None:
    width = x.shape[1]
    for pair in range(len(dy)):
        a, b, slope = item(left, pair) * width, item(right, pair) * width, item(dy, pair)
        if b >= 0:
            add_scaled(dx, a, slope, x, b, width)
            add_scaled(dx, b, slope, x, a, width)
