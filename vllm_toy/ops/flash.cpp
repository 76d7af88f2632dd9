// Blocked attention for CPUs with AVX-512 BF16 and no AMX, where torch's runs far below the matmul
// rate. Logits, softmax statistics and sums are float32.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>

namespace {

using Size = int64_t;
using BFloat16 = uint16_t;
constexpr Size kBlock = 64;  // Queries, and keys, per tile.
constexpr int kVectors = kBlock / 16, kRows = 4;

// A word, which is one float32 or two bfloat16, for each query of a tile. With queries along the
// lanes, softmax needs no reduction across lanes.
struct Lanes {
  __m512 part[kVectors];
  void* word(Size query) { return reinterpret_cast<char*>(part) + 4 * query; }
};
template <class T>
constexpr int kPerWord = 4 / sizeof(T);

// Makes words of the next kPerWord<T> results of `next`.
template <class T, class Next>
inline __m512 pack(Next next) {
  const __m512 low = next();
  if constexpr (kPerWord<T> == 1) return low;
  const __m512i lane = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i order = _mm512_add_epi32(_mm512_mullo_epi32(lane, _mm512_set1_epi32(0x10001)),
                                         _mm512_set1_epi32(16 << 16));
  return (__m512)_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(next(), low));
}

// Hands `take` the products of `left`, [rows, words], and `right`, [words, queries].
template <class T, class Take>
inline void multiply(const T* left, const Lanes* right, Size rows, Size words, Take take) {
  for (Size first = 0; first < rows; first += kRows) {
    __m512 sums[kRows][kVectors] = {};
    for (Size i = 0; i < words; ++i) {
      for (int r = 0; r < kRows; ++r) {
        int32_t word;
        std::memcpy(&word, left + kPerWord<T> * ((first + r) * words + i), 4);
        const auto a = (__m512)_mm512_set1_epi32(word);
        for (int v = 0; v < kVectors; ++v) {
          const __m512 b = right[i].part[v], sum = sums[r][v];
          sums[r][v] = kPerWord<T> == 1 ? _mm512_fmadd_ps(a, b, sum)
                                        : _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
        }
      }
    }
#pragma GCC unroll 16
    for (int n = 0; n < kRows * kVectors; ++n) {
      take(first + n / kVectors, n % kVectors, sums[n / kVectors][n % kVectors]);
    }
  }
}

// 2 ** x for x <= 0, from Taylor's series, cut where T cannot tell. NaN stays NaN.
template <class T>
inline __m512 power_of_two(__m512 x) {
  x = _mm512_max_ps(_mm512_set1_ps(-200), x);
  const __m512 whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT);
  const __m512 y = (x - whole) * float(M_LN2);
  constexpr float kTerms[] = {1, 1, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040};
  int n = kPerWord<T> == 1 ? 7 : 5;
  __m512 sum = _mm512_set1_ps(kTerms[n]);
  while (n--) sum = _mm512_fmadd_ps(sum, y, _mm512_set1_ps(kTerms[n]));
  return _mm512_scalef_ps(sum, whole);
}

// One step of online softmax. Returns the factor by which earlier sums shrink.
template <class T>
Lanes soften(const Lanes* logits, Lanes* weights, Lanes& largest, Lanes& total) {
  Lanes shrink;
  for (int v = 0; v < kVectors; ++v) {
    __m512 top = largest.part[v], added{};
    for (Size key = 0; key < kBlock; ++key) top = _mm512_max_ps(top, logits[key].part[v]);
    for (Size i = 0, key = 0; key < kBlock; ++i) {
      weights[i].part[v] = pack<T>([&] {
        const __m512 weight = power_of_two<T>(logits[key++].part[v] - top);
        added += weight;
        return weight;
      });
    }
    shrink.part[v] = power_of_two<T>(largest.part[v] - top);
    largest.part[v] = top;
    total.part[v] = _mm512_fmadd_ps(total.part[v], shrink.part[v], added);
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
    const __m512 hidden = _mm512_set1_ps(-INFINITY);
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
        multiply(keys, queries.get(), kBlock, words, [&](Size n, int v, __m512 dot) {
          logits[n].part[v] = block * kBlock + n < length ? dot * factor : hidden;
        });
        const Lanes shrink = soften<T>(logits, weights, largest, total);
        multiply(keys + tile, weights, size, kBlock / kPerWord<T>, [&](Size i, int v, __m512 sum) {
          sums[i].part[v] = _mm512_fmadd_ps(sums[i].part[v], shrink.part[v], sum);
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
auto flash_bfloat16 = &flash<BFloat16>;
}
#endif
