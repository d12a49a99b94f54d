// The product of a sparse matrix and a table, of which only some rows are at hand.
// Entry e of the matrix is values[e] at (rows[e], columns[e]). The table's row c is at slots[c].
#include "simd.h"

// Adds to y. Returns how many entries lie outside y, or need a row that is not at hand.
KERNEL i64 look_up(const i64* rows, const i64* columns, const float* values, i64 entries,
                   const int32_t* slots, i64 table_rows, const float* table, i64 width, i64 y_rows,
                   float* y) {
  i64 missed = 0;
  for (i64 e = 0; e < entries; e++)
    if (uint64_t(rows[e]) >= uint64_t(y_rows) || uint64_t(columns[e]) >= uint64_t(table_rows) ||
        slots[columns[e]] < 0)
      missed++;
    else if (values[e] != 0)
      add_scaled(y + rows[e] * width, values[e], table + slots[columns[e]] * width, width);
  return missed;
}

// Adds to dtable, for entries that look_up has accepted.
KERNEL void look_up_gradient(const i64* rows, const i64* columns, const float* values, i64 entries,
                             const int32_t* slots, const float* dy, i64 width, float* dtable) {
  for (i64 e = 0; e < entries; e++)
    if (values[e] != 0)
      add_scaled(dtable + slots[columns[e]] * width, values[e], dy + rows[e] * width, width);
}
