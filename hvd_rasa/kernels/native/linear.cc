// A dense layer of which only some connections exist, on tiles.
// Output j reads the inputs sources[starts[j]] to sources[starts[j + 1] - 1].
#include "simd.h"

namespace {

// The sums of neighbouring lanes: those of `a`, then those of `b`.
inline Floats fold(Floats a, Floats b) {
  Ints even;
  UNROLLED for (int i = 0; i < LANES; i++) even[i] = 2 * i;
  return __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
}

// Summing four vectors together takes far fewer shuffles than summing each.
inline void add_four_sums(float* to, Floats a, Floats b, Floats c, Floats d) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  Floats sums = fold(fold(a, b), fold(c, d));
  UNROLLED for (int lanes = LANES; lanes > 4; lanes /= 2) sums = fold(sums, sums);
  *reinterpret_cast<Four*>(to) += Four{sums[0], sums[1], sums[2], sums[3]};
}

}  // namespace

// y = weights . x + bias, or with `add`, y += that. `bias` may be null.
KERNEL void linear(const int32_t* starts, const int32_t* sources, const float* weights,
                   const float* bias, const float* x, i64 tiles, i64 inputs, i64 outputs, i64 add,
                   float* y) {
  constexpr int CHAINS = LANES == 16 ? 2 : 1;  // Enough independent sums to hide their latency.
#pragma omp parallel
  {
    FlushDenormals flush;
#pragma omp for collapse(2)
    for (i64 tile = 0; tile < tiles; tile++)
      for (i64 j = 0; j < outputs; j++) {
        const Floats* in = vectors(x + tile * inputs * TILE);
        Floats* out = vectors(y + (tile * outputs + j) * TILE);
        Floats sums[CHAINS][VECTORS] = {};
        i64 k = starts[j], end = starts[j + 1];
        for (; k + CHAINS <= end; k += CHAINS)
          UNROLLED for (int c = 0; c < CHAINS; c++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
              sums[c][v] += weights[k + c] * in[i64(sources[k + c]) * VECTORS + v];
        if (k < end)
          UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[0][v] += weights[k] * in[i64(sources[k]) * VECTORS + v];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          Floats sum = CHAINS == 2 ? sums[0][v] + sums[CHAINS - 1][v] : sums[0][v];
          if (bias) sum += bias[j];
          out[v] = add ? out[v] + sum : sum;
        }
      }
  }
}

// Adds to the gradients of the weights and of the bias, which may be null.
KERNEL void linear_gradient(const int32_t* starts, const int32_t* sources, const float* x,
                            const float* dy, i64 tiles, i64 inputs, i64 outputs,
                            float* __restrict dweights, float* dbias) {
#pragma omp parallel
  {
    FlushDenormals flush;
    for (i64 tile = 0; tile < tiles; tile++) {
      const Floats* in = vectors(x + tile * inputs * TILE);
#pragma omp for schedule(static) nowait
      for (i64 j = 0; j < outputs; j++) {
        Floats out[VECTORS], total = {};
        UNROLLED for (int v = 0; v < VECTORS; v++)
          total += out[v] = vectors(dy + (tile * outputs + j) * TILE)[v];
        if (dbias) dbias[j] += sum_of(total);
        auto products = [&](i64 k) {
          const Floats* source = in + i64(sources[k]) * VECTORS;
          Floats sum = out[0] * source[0];
          UNROLLED for (int v = 1; v < VECTORS; v++) sum += out[v] * source[v];
          return sum;
        };
        i64 k = starts[j], end = starts[j + 1];
        for (; k + 4 <= end; k += 4)
          add_four_sums(dweights + k, products(k), products(k + 1), products(k + 2),
                        products(k + 3));
        for (; k < end; k++) dweights[k] += sum_of(products(k));
      }
    }
  }
}
