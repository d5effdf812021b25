// Embedding lookup, RMSNorm, LayerNorm, residual sums, soft-capping and gated activations such as SwiGLU.

#include <cfloat>

#include "elementwise/activations.h"
#include "kernels.h"
#include "simd/several.h"
#include "simd/vector.h"

namespace NYBBLE_ISA {
namespace {

constexpr auto kAdd = [](auto left, auto right) { return left + right; };

// y = function(inputs...), where the function takes `Several` as well as `Floats`.
template <typename Function, typename... Pointers>
__attribute__((flatten)) void map_values(int64_t count, float* y, Function function, Pointers... inputs) {
  using Wide = Several<4>;
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) store(y + i, function(Wide::at(inputs + i)...));
  for (; i < count; i += kLanes) store_some(y + i, function(load_some(inputs + i, count - i)...), count - i);
}

template <typename Function, typename... Inputs>
void map_rows(Pool& pool, int64_t rows, Output y, const Function& function, Inputs... inputs) {
  pool.for_each(rows, kSerialValues / y.width,
                [&](int64_t row) { map_values(y.width, y[row], function, inputs[row]...); });
}

void divide_by_root(const float* x, const float* weight, int64_t count, float mean_square, float* y) {
  const Floats factor = splat(1 / std::sqrt(mean_square));
  map_values(count, y, [factor](auto values, auto weights) { return values * factor * weights; }, x, weight);
}

void normalize(const float* x, const float* weight, int64_t size, float epsilon, float* y) {
  divide_by_root(x, weight, size, sum_of_squares(x, size) / size + epsilon, y);
}

// The sum of step(sum, values) over a row. One chain of sums would wait on itself, so there are several.
template <typename Step>
float sum_row(const float* x, int64_t size, float padding, const Step& step) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    NYBBLE_UNROLL for (int v = 0; v < 4; ++v) sums[v] = step(sums[v], load(x + i + v * kLanes));
  }
  for (; i < size; i += kLanes) {
    float padded[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) padded[lane] = i + lane < size ? x[i + lane] : padding;
    sums[0] = step(sums[0], load(padded));
  }
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Centres first, since the mean square less the squared mean would cancel badly.
void standardize(const float* x, const float* weight, const float* bias, int64_t size, float epsilon, float* y) {
  const float mean = sum_row(x, size, 0, kAdd) / size;
  const Floats means = splat(mean);
  const auto add_square = [=](auto sums, auto values) { return multiply_add(values - means, values - means, sums); };
  const Floats factor = splat(1 / std::sqrt(sum_row(x, size, mean, add_square) / size + epsilon));
  const auto finish = [=](auto values, auto weights, auto biases) {
    return multiply_add((values - means) * factor, weights, biases);
  };
  map_values(size, y, finish, x, weight, bias);
}

}  // namespace

void embed(Pool& pool, int64_t rows, const int32_t* token_ids, Table table, int64_t before, int64_t after, Output y) {
  with_type(table.element, [&](auto type) {
    pool.for_each(rows, kSerialValues / y.width, [&](int64_t row) {
      const int64_t own = token_ids[row] - before;
      if (own < 0 || own >= table.rows) return static_cast<void>(std::fill_n(y[row], y.width, 0.0f));
      widen(static_cast<const decltype(type)*>(table.data) + own * table.width, table.width, y[row]);
    });
  });
}

void add(Pool& pool, int64_t rows, Input a, Input b, Output y) { map_rows(pool, rows, y, kAdd, a, b); }

void scale(Pool& pool, int64_t rows, Input x, float factor, Output y) {
  map_rows(pool, rows, y, [factor](auto values) { return values * splat(factor); }, x);
}

// A row of logits is long, and often alone. So threads share parts of rows.
void soft_cap(Pool& pool, int64_t rows, Input x, float cap, Output y) {
  const int64_t parts = divide_up(y.width, kSerialValues);
  pool.for_each(rows * parts, kSerialValues / y.width, [&](int64_t item) {
    const int64_t row = item / parts, start = item % parts * kSerialValues;
    for_each_vector(std::min(kSerialValues, y.width - start), [&](int64_t i, int64_t some) {
      const Floats values = load_some(x[row] + start + i, some);
      const Floats unless_finite = values - where_at_most(max(values, -values), splat(FLT_MAX), values);
      store_some(y[row] + start + i, soft_capped(values, cap) + unless_finite, some);
    });
  });
}

void scale_by_position(Pool& pool, int64_t rows, Input x, Rows<const int32_t> positions, float beta, int64_t length,
                       Output y) {
  pool.for_each(rows, kSerialValues / y.width, [&](int64_t row) {
    const Floats factor = splat(1 + beta * std::log1p(static_cast<float>(*positions[row] / length)));
    map_values(y.width, y[row], [factor](auto values) { return values * factor; }, x[row]);
  });
}

void rms_norm(Pool& pool, int64_t rows, Input x, const float* weight, int64_t size, float epsilon, Output y) {
  pool.for_each(rows, kSerialValues / y.width, [&](int64_t row) {
    for (int64_t start = 0; start < y.width; start += size) {
      normalize(x[row] + start, weight, size, epsilon, y[row] + start);
    }
  });
}

void add_rms_norm(Pool& pool, int64_t rows, Input x, Input residual, const float* weight, int64_t size, float epsilon,
                  Output total, Output y) {
  pool.for_each(rows, kSerialValues / y.width, [&](int64_t row) {
    map_values(y.width, total[row], kAdd, x[row], residual[row]);
    for (int64_t start = 0; start < y.width; start += size) {
      normalize(total[row] + start, weight, size, epsilon, y[row] + start);
    }
  });
}

void gated_rms_norm(Pool& pool, int64_t rows, Input x, Input gate, const float* weight, int64_t size, float epsilon,
                    bool gate_first, Output y) {
  const auto gated = [](auto values, auto gates) { return values * silu(gates); };
  pool.for_each(rows, kSerialValues / y.width, [&](int64_t row) {
    for (int64_t start = 0; start < y.width; start += size) {
      float* const run = y[row] + start;
      if (gate_first) map_values(size, run, gated, x[row] + start, gate[row] + start);
      normalize(gate_first ? run : x[row] + start, weight + start, size, epsilon, run);
      if (!gate_first) map_values(size, run, gated, run, gate[row] + start);
    }
  });
}

void square_sums(Pool& pool, int64_t rows, Input x, int64_t column, Output y) {
  pool.for_each(rows, kSerialValues / x.width, [&](int64_t row) {
    for (int64_t i = 0; i < y.width; ++i) y[row][i] = i == column ? sum_of_squares(x[row], x.width) : 0;
  });
}

void divide_by_rms(Pool& pool, int64_t rows, Input x, Input square_sums, const float* weight, int64_t size,
                   float epsilon, Output y) {
  pool.for_each(rows, kSerialValues / y.width, [&](int64_t row) {
    divide_by_root(x[row], weight, y.width, *square_sums[row] / size + epsilon, y[row]);
  });
}

void layer_norm(Pool& pool, int64_t rows, Input x, const float* weight, const float* bias, float epsilon, Output y) {
  pool.for_each(rows, kSerialValues / y.width,
                [&](int64_t row) { standardize(x[row], weight, bias, y.width, epsilon, y[row]); });
}

void activate(Pool& pool, int64_t rows, Input x, Activation activation, std::optional<Input> times, Output y) {
  with_activation(activation, [&](const auto& function) {
    if (!times) return map_rows(pool, rows, y, function, x);
    map_rows(pool, rows, y, [&](auto gate, auto up) { return function(gate) * up; }, x, *times);
  });
}

}  // namespace NYBBLE_ISA
