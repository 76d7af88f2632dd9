// Single-pass CPU kernels. They compute in float32 and round once. native.py builds and calls them.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

using Size = int64_t;
using BFloat16 = uint16_t;
constexpr Size kParallelFrom = 1 << 14;  // Below this many elements, waking threads costs more.

inline float load(float x) { return x; }
inline float load(BFloat16 x) {
  const uint32_t bits = uint32_t{x} << 16;
  float wide;
  std::memcpy(&wide, &bits, 4);
  return wide;
}

inline void store(float& to, float x) { to = x; }
inline void store(BFloat16& to, float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  to = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties go to even.
}

// x and out are [rows, heads, size]. Row n turns by row n % period of the table.
template <class T, bool interleaved>
void rotate(const T* x, T* out, const float* table, Size rows, Size heads, Size size,
            Size row_stride, Size head_stride, Size period) {
  const Size half = size / 2;
#pragma omp parallel for if (rows * heads * size > kParallelFrom)
  for (Size row = 0; row < rows; ++row) {
    const float *cos = table + row % period * size, *sin = cos + half;
    for (Size head = 0; head < heads; ++head) {
      const T* from = x + row * row_stride + head * head_stride;
      T* to = out + (row * heads + head) * size;
#pragma omp simd
      for (Size i = 0; i < half; ++i) {
        const Size first = interleaved ? 2 * i : i, second = interleaved ? 2 * i + 1 : i + half;
        const float a = load(from[first]), b = load(from[second]);
        store(to[first], a * cos[i] - b * sin[i]);
        store(to[second], b * cos[i] + a * sin[i]);
      }
    }
  }
}

// x and out are [rows, size].
template <class T>
void rms_norm(const T* x, T* out, const T* weight, Size rows, Size size, double epsilon) {
#pragma omp parallel for if (rows * size > kParallelFrom)
  for (Size row = 0; row < rows; ++row) {
    const T* from = x + row * size;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Size i = 0; i < size; ++i) squares += load(from[i]) * load(from[i]);
    const float factor = 1 / std::sqrt(squares / size + epsilon);
#pragma omp simd
    for (Size i = 0; i < size; ++i) {
      store(out[row * size + i], load(from[i]) * factor * load(weight[i]));
    }
  }
}

// e ** x for x from -87 to 88, in ops that the compiler can vectorise. NaN stays NaN.
inline float exponential(float x) {
  const int32_t whole = x == x ? int32_t(x * float(M_LOG2E) + 128.5f) - 128 : 0;
  const float rest = x - whole * float(M_LN2);
  constexpr float kTerms[] = {1, 1, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040};
  float sum = kTerms[7];
#pragma GCC unroll 7
  for (int n = 6; n >= 0; --n) sum = sum * rest + kTerms[n];
  const int32_t bits = (whole + 127) << 23;
  float power;
  std::memcpy(&power, &bits, 4);
  return sum * power;
}

// GELU's tanh form, since x * (1 + tanh(u)) / 2 is x / (1 + exp(-2u)).
template <class T>
void tanh_gelu(const T* x, T* out, Size count) {
  constexpr float kFactor = -2 * M_SQRT1_2 * M_2_SQRTPI;
#pragma omp parallel for simd if (parallel : count > kParallelFrom)
  for (Size i = 0; i < count; ++i) {
    const float value = load(x[i]);
    const float exponent = kFactor * value * (1 + 0.044715f * value * value);
    const float bounded = exponent < -87 ? -87 : exponent > 88 ? 88 : exponent;
    store(out[i], exponent > 80 ? 0 * value : value / (1 + exponential(bounded)));
  }
}

// query and out are [batch, length, heads, size]. An entry is a key, then its value.
// rows, [batch, kv_heads, keys], picks entries, and visible is [batch, length, keys].
template <class T>
void attend(const T* query, T* out, const T* entries, const Size* rows, const bool* visible,
            Size batch, Size length, Size heads, Size kv_heads, Size keys, Size size,
            double scale) {
  constexpr Size kBlock = 64;  // Blocks add up in float64, so the error does not grow with keys.
  const Size tasks = batch * length * heads;
#pragma omp parallel if (tasks * keys * size > kParallelFrom)
  {
    std::vector<float> logits(keys), wide(size), partial(size);
    std::vector<double> total(size);
#pragma omp for schedule(dynamic, heads / kv_heads)
    for (Size task = 0; task < tasks; ++task) {
      const Size token = task / heads, kv_head = task % heads / (heads / kv_heads);
      const Size* picked = rows + (token / length * kv_heads + kv_head) * keys;
      const bool* sees = visible + token * keys;
      for (Size i = 0; i < size; ++i) wide[i] = load(query[task * size + i]);

      float largest = -INFINITY;
      for (Size key = 0; key < keys; ++key) {
        if (!sees[key]) continue;
        const T* entry = entries + picked[key] * 2 * size;
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (Size i = 0; i < size; ++i) dot += wide[i] * load(entry[i]);
        largest = std::max(largest, logits[key] = dot * scale);
      }

      double weights = 0;
      std::fill(total.begin(), total.end(), 0);
      for (Size first = 0; first < keys; first += kBlock) {
        std::fill(partial.begin(), partial.end(), 0);
        for (Size key = first; key < std::min(keys, first + kBlock); ++key) {
          if (!sees[key]) continue;
          const T* value = entries + (picked[key] * 2 + 1) * size;
          const float weight = std::exp(logits[key] - largest);
          weights += weight;
#pragma omp simd
          for (Size i = 0; i < size; ++i) partial[i] += weight * load(value[i]);
        }
        for (Size i = 0; i < size; ++i) total[i] += partial[i];
      }
      const double factor = 1 / weights;
      for (Size i = 0; i < size; ++i) store(out[task * size + i], total[i] * factor);
    }
  }
}

}  // namespace

// Each export is a pointer to a kernel, named for its torch dtype.
#define EXPORT(T, dtype)                          \
  auto rotate_pairs_##dtype = &rotate<T, true>;   \
  auto rotate_halves_##dtype = &rotate<T, false>; \
  auto rms_norm_##dtype = &rms_norm<T>;           \
  auto tanh_gelu_##dtype = &tanh_gelu<T>;         \
  auto attend_##dtype = &attend<T>;

extern "C" {
EXPORT(float, float32)
EXPORT(BFloat16, bfloat16)
}
