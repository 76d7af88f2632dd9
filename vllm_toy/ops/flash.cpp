// Blocked attention, for the CPUs on which torch's was measured to run well below the matmul rate:
// those with AVX-512 BF16 and no AMX, and AMD's with only AVX2. Logits, softmax statistics and sums
// are float32.
#if (defined(__AVX512BF16__) && !defined(__AMX_BF16__)) || \
    (defined(__AVX2__) && defined(__SSE4A__) && !defined(__AVX512F__))
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>

#include "vectors.h"

namespace {

using Size = int64_t;
constexpr Size kBlock = 64;  // Queries, and keys, per tile.
constexpr int kVectors = kBlock * 4 / sizeof(Vector), kRows = 4;

// A word for each query of a tile. With queries along the lanes, softmax needs no reduction across
// lanes.
struct Lanes {
  Vector part[kVectors];
  void* word(Size query) { return reinterpret_cast<char*>(part) + 4 * query; }
};

// Hands `take` the products of `left`, [rows, words], and `right`, [words, queries], for the
// vectors of queries from `kFrom` on.
template <class T, int kFrom = 0, class Take>
inline void multiply(const T* left, const Lanes* right, Size rows, Size words, Take take) {
  constexpr int kWidth = std::min(kInRegisters, kVectors - kFrom);
  for (Size first = 0; first < rows; first += kRows) {
    Vector sums[kRows][kWidth] = {};
    for (Size i = 0; i < words; ++i) {
      for (int r = 0; r < kRows; ++r) {
        int32_t word;
        std::memcpy(&word, left + kPerWord<T> * ((first + r) * words + i), 4);
        const Vector a = splat_word(word);
        for (int v = 0; v < kWidth; ++v) {
          sums[r][v] = add_products<T>(sums[r][v], a, in_register(right[i].part[kFrom + v]));
        }
      }
    }
#pragma GCC unroll 16
    for (int n = 0; n < kRows * kWidth; ++n) {
      take(first + n / kWidth, kFrom + n % kWidth, sums[n / kWidth][n % kWidth]);
    }
  }
  if constexpr (kFrom + kWidth < kVectors) {
    multiply<T, kFrom + kWidth>(left, right, rows, words, take);
  }
}

// 2 ** x for x <= 0, from Taylor's series, cut where T cannot tell. NaN stays NaN.
template <class T>
inline Vector power_of_two(Vector x) {
  x = larger(splat(kVanishes), x);
  const Vector whole = nearest(x);
  const Vector y = (x - whole) * float(M_LN2);
  constexpr float kTerms[] = {1, 1, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040};
  int n = kPerWord<T> == 1 ? 7 : 5;
  Vector sum = splat(kTerms[n]);
  while (n--) sum = multiply_add(sum, y, splat(kTerms[n]));
  return times_power_of_two(sum, whole);
}

// One step of online softmax. Returns the factor by which earlier sums shrink.
template <class T>
Lanes soften(const Lanes* logits, Lanes* weights, Lanes& largest, Lanes& total) {
  Lanes shrink;
  for (int v = 0; v < kVectors; ++v) {
    Vector top = largest.part[v], added{};
    for (Size key = 0; key < kBlock; ++key) top = larger(top, logits[key].part[v]);
    for (Size i = 0, key = 0; key < kBlock; ++i) {
      weights[i].part[v] = pack<T>([&] {
        const Vector weight = power_of_two<T>(logits[key++].part[v] - top);
        added += weight;
        return weight;
      });
    }
    shrink.part[v] = power_of_two<T>(largest.part[v] - top);
    largest.part[v] = top;
    total.part[v] = multiply_add(total.part[v], shrink.part[v], added);
  }
  return shrink;
}

// Tensors are [length, heads, size] with `size` a multiple of kRows. Only rows have a stride.
template <class T>
void flash(const T* query, T* out, const T* key, const T* value, Size length, Size heads, Size size,
           Size query_stride, Size key_stride, Size value_stride, double scale) {
  const Size blocks = (length + kBlock - 1) / kBlock, tile = kBlock * size;
  const Size words = size / kPerWord<T>;
  const float factor = scale * M_LOG2E;
  // By head and block: keys as [kBlock, size], then values as [size, kBlock].
  const std::unique_ptr<T[]> packed(new T[heads * blocks * 2 * tile]);
#pragma omp parallel
  {
#pragma omp for
    for (Size task = 0; task < heads * blocks; ++task) {
      const Size column = task / blocks * size, first = task % blocks * kBlock;
      T *keys = &packed[task * 2 * tile], *values = keys + tile;
      std::fill_n(keys, 2 * tile, 0);
      for (Size n = 0; n < std::min(kBlock, length - first); ++n) {
        std::copy_n(key + (first + n) * key_stride + column, size, keys + n * size);
        const T* row = value + (first + n) * value_stride + column;
        for (Size i = 0; i < size; ++i) values[i * kBlock + n] = row[i];
      }
    }

    const std::unique_ptr<Lanes[]> queries(new Lanes[words]), sums(new Lanes[size]);
    Lanes logits[kBlock], weights[kBlock / kPerWord<T>], largest, total, result;
    const Vector hidden = splat(-INFINITY);
#pragma omp for schedule(dynamic)
    for (Size task = 0; task < heads * blocks; ++task) {
      const Size head = task / blocks, first = task % blocks * kBlock;
      const Size rows = std::min(kBlock, length - first);
      std::fill_n(queries.get(), words, Lanes{});
      for (Size n = 0; n < rows; ++n) {
        const T* row = query + (first + n) * query_stride + head * size;
        for (Size i = 0; i < words; ++i) std::memcpy(queries[i].word(n), row + kPerWord<T> * i, 4);
      }

      std::fill_n(sums.get(), size, total = Lanes{});
      std::fill_n(largest.part, kVectors, hidden);
      for (Size block = 0; block < blocks; ++block) {
        const T* keys = &packed[(head * blocks + block) * 2 * tile];
        multiply(keys, queries.get(), kBlock, words, [&](Size n, int v, Vector dot) {
          logits[n].part[v] = block * kBlock + n < length ? dot * factor : hidden;
        });
        const Lanes shrink = soften<T>(logits, weights, largest, total);
        multiply(keys + tile, weights, size, kBlock / kPerWord<T>, [&](Size i, int v, Vector sum) {
          sums[i].part[v] = multiply_add(sums[i].part[v], shrink.part[v], sum);
        });
      }

      for (Size i = 0; i < size; i += kPerWord<T>) {
        for (int v = 0; v < kVectors; ++v) {
          const Lanes* sum = &sums[i];
          result.part[v] = pack<T>([&] { return sum++->part[v] / total.part[v]; });
        }
        for (Size n = 0; n < rows; ++n) {
          std::memcpy(out + ((first + n) * heads + head) * size + i, result.word(n), 4);
        }
      }
    }
  }
}

}  // namespace

extern "C" {
auto flash_float32 = &flash<float>;
#ifdef __AVX512BF16__
auto flash_bfloat16 = &flash<BFloat16>;
#endif
}
#endif
