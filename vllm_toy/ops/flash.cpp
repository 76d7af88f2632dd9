// Blocked bfloat16 attention for CPUs with AVX-512 BF16 and no AMX, where torch's runs far below
// the matmul rate. Logits, softmax statistics and sums are float32.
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

// One float32, or one pair of bfloat16, for each query of a tile. With queries along the lanes,
// softmax needs no reduction across lanes.
struct Lanes {
  __m512 part[kVectors];
};

// out[row] (+)= the sum over i of left[row][2i, 2i + 1] . right[i]
template <bool accumulate>
void multiply(const BFloat16* left, const Lanes* right, Lanes* out, Size rows, Size pairs) {
  for (Size first = 0; first < rows; first += kRows) {
    __m512 sums[kRows][kVectors];
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) sums[r][v] = accumulate ? out[first + r].part[v] : __m512{};
    }
    for (Size i = 0; i < pairs; ++i) {
      for (int r = 0; r < kRows; ++r) {
        int32_t pair;
        std::memcpy(&pair, left + 2 * ((first + r) * pairs + i), 4);
        const auto both = (__m512bh)_mm512_set1_epi32(pair);
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = _mm512_dpbf16_ps(sums[r][v], both, (__m512bh)right[i].part[v]);
        }
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) out[first + r].part[v] = sums[r][v];
    }
  }
}

// 2 ** x for x <= 0, from five terms of Taylor's series: within 4e-6. NaN stays NaN.
inline __m512 power_of_two(__m512 x) {
  x = _mm512_max_ps(_mm512_set1_ps(-200), x);
  const __m512 whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT);
  const __m512 y = (x - whole) * float(M_LN2);
  const __m512 tail = 1.f / 6 + y * (1.f / 24 + y * (1.f / 120));
  return _mm512_scalef_ps(1 + y * (1 + y * (.5f + y * tail)), whole);
}

// Rounds both to bfloat16, and puts them side by side in each lane.
inline __m512 pair_up(__m512 low, __m512 high) {
  const __m512i lane = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i order = _mm512_add_epi32(_mm512_mullo_epi32(lane, _mm512_set1_epi32(0x10001)),
                                         _mm512_set1_epi32(16 << 16));
  return (__m512)_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}

// One step of online softmax: turns a tile's logits into weights, and rescales what came before.
void soften(Lanes* logits, Size keys, float factor, Lanes* weights, Lanes& largest, Lanes& total,
            Lanes* sums, Size size) {
  for (int v = 0; v < kVectors; ++v) {
    __m512 top = largest.part[v], added{};
    for (Size key = 0; key < kBlock; ++key) {
      __m512& logit = logits[key].part[v];
      logit = key < keys ? logit * factor : _mm512_set1_ps(-INFINITY);
      top = _mm512_max_ps(top, logit);
    }
    for (Size key = 0; key < kBlock; key += 2) {
      const __m512 even = power_of_two(logits[key].part[v] - top);
      const __m512 odd = power_of_two(logits[key + 1].part[v] - top);
      added += even + odd;
      weights[key / 2].part[v] = pair_up(even, odd);
    }
    const __m512 shrink = power_of_two(largest.part[v] - top);
    largest.part[v] = top;
    total.part[v] = total.part[v] * shrink + added;
    for (Size i = 0; i < size; ++i) sums[i].part[v] *= shrink;
  }
}

// Tensors are [length, heads, size] with `size` a multiple of kRows. Only rows have a stride.
void flash(const BFloat16* query, BFloat16* out, const BFloat16* key, const BFloat16* value,
           Size length, Size heads, Size size, Size query_stride, Size key_stride,
           Size value_stride, double scale) {
  const Size blocks = (length + kBlock - 1) / kBlock, tile = kBlock * size, pairs = size / 2;
  // By head and block: keys as [kBlock, size], then values as [size, kBlock].
  const std::unique_ptr<BFloat16[]> packed(new BFloat16[heads * blocks * 2 * tile]);
#pragma omp parallel
  {
#pragma omp for
    for (Size task = 0; task < heads * blocks; ++task) {
      const Size column = task / blocks * size, first = task % blocks * kBlock;
      BFloat16 *keys = &packed[task * 2 * tile], *values = keys + tile;
      std::fill_n(keys, 2 * tile, 0);
      for (Size n = 0; n < std::min(kBlock, length - first); ++n) {
        std::copy_n(key + (first + n) * key_stride + column, size, keys + n * size);
        const BFloat16* row = value + (first + n) * value_stride + column;
        for (Size i = 0; i < size; ++i) values[i * kBlock + n] = row[i];
      }
    }

    const std::unique_ptr<Lanes[]> queries(new Lanes[pairs]), sums(new Lanes[size]);
    Lanes logits[kBlock], weights[kBlock / 2], largest, total;
    const auto lane = [](Lanes& lanes, Size n) { return reinterpret_cast<char*>(&lanes) + 4 * n; };
#pragma omp for schedule(dynamic)
    for (Size task = 0; task < heads * blocks; ++task) {
      const Size head = task / blocks, first = task % blocks * kBlock;
      const Size rows = std::min(kBlock, length - first);
      std::fill_n(queries.get(), pairs, Lanes{});
      for (Size n = 0; n < rows; ++n) {
        const BFloat16* row = query + (first + n) * query_stride + head * size;
        for (Size i = 0; i < pairs; ++i) std::memcpy(lane(queries[i], n), row + 2 * i, 4);
      }

      std::fill_n(sums.get(), size, total = Lanes{});
      std::fill_n(largest.part, kVectors, _mm512_set1_ps(-INFINITY));
      for (Size block = 0; block < blocks; ++block) {
        const BFloat16* keys = &packed[(head * blocks + block) * 2 * tile];
        multiply<false>(keys, queries.get(), logits, kBlock, pairs);
        soften(logits, length - block * kBlock, scale * M_LOG2E, weights, largest, total,
               sums.get(), size);
        multiply<true>(keys + tile, weights, sums.get(), size, kBlock / 2);
      }

      for (Size i = 0; i < pairs; ++i) {
        Lanes result;
        for (int v = 0; v < kVectors; ++v) {
          const __m512 sum = total.part[v];
          result.part[v] = pair_up(sums[2 * i].part[v] / sum, sums[2 * i + 1].part[v] / sum);
        }
        for (Size n = 0; n < rows; ++n) {
          std::memcpy(out + ((first + n) * heads + head) * size + 2 * i, lane(result, n), 4);
        }
      }
    }
  }
}

}  // namespace

extern "C" {
auto flash_bfloat16 = &flash;
}
#endif
