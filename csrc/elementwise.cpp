// The small operations between the matrix products.

#include "kernels.h"
#include "vector.h"

namespace NYBBLE_ISA {
namespace {

// Below this many values, waking another thread costs more than it saves.
constexpr int64_t kSerialValues = 16384;

template <typename Combine>
void combine_rows(Pool& pool, int64_t rows, Input a, Input b, Output y, const Combine& combine) {
  pool.for_each(rows, kSerialValues / y.width, [&](int64_t row) {
    const float *left = a[row], *right = b[row];
    float* to = y[row];
    for (int64_t count = y.width; count > 0; count -= kLanes, left += kLanes, right += kLanes, to += kLanes) {
      store_some(to, combine(load_some(left, count), load_some(right, count)), count);
    }
  });
}

void normalize(const float* x, const float* weight, int64_t size, float epsilon, float* y) {
  Floats squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats values = load_some(x + i, size - i);
    squares = multiply_add(values, values, squares);
  }
  const Floats factor = splat(1 / std::sqrt(sum_of(squares) / size + epsilon));
  for (int64_t i = 0; i < size; i += kLanes) {
    store_some(y + i, load_some(x + i, size - i) * factor * load_some(weight + i, size - i), size - i);
  }
}

}  // namespace

void embed(Pool& pool, int64_t rows, const int32_t* token_ids, Table table, Output y) {
  check_indices("token id", token_ids, rows, 0, table.rows);
  with_type(table.element, [&](auto type) {
    pool.for_each(rows, kSerialValues / y.width, [&](int64_t row) {
      widen(static_cast<const decltype(type)*>(table.data) + token_ids[row] * table.width, table.width, y[row]);
    });
  });
}

void add(Pool& pool, int64_t rows, Input a, Input b, Output y) {
  combine_rows(pool, rows, a, b, y, [](Floats left, Floats right) { return left + right; });
}

void rms_norm(Pool& pool, int64_t rows, Input x, const float* weight, int64_t size, float epsilon, Output y) {
  pool.for_each(rows, kSerialValues / y.width, [&](int64_t row) {
    for (int64_t start = 0; start < y.width; start += size) {
      normalize(x[row] + start, weight, size, epsilon, y[row] + start);
    }
  });
}

void gated_silu(Pool& pool, int64_t rows, Input gate, Input up, Output y) {
  combine_rows(pool, rows, gate, up, y, [](Floats g, Floats u) { return g / (splat(1.0f) + exponential(-g)) * u; });
}

}  // namespace NYBBLE_ISA
