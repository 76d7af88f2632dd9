// The vector instructions of flash.cpp, on the CPUs where that kernel beats torch's.
#include <immintrin.h>

#include <cstdint>

using BFloat16 = uint16_t;
// A word is one float32 or two bfloat16.
template <class T>
constexpr int kPerWord = 4 / sizeof(T);

#ifdef __AVX512BF16__
using Vector = __m512;
constexpr int kInRegisters = 4;  // Vectors of sums, for each of four rows.

inline Vector in_register(Vector x) { return x; }
inline Vector splat(float x) { return _mm512_set1_ps(x); }
inline Vector splat_word(int32_t x) { return (Vector)_mm512_set1_epi32(x); }
inline Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }  // `b` if either is NaN.
inline Vector nearest(Vector x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
inline Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

constexpr float kVanishes = -200;  // 2 to this power comes out as zero.
inline Vector times_power_of_two(Vector x, Vector whole) { return _mm512_scalef_ps(x, whole); }

template <class T>
inline Vector add_products(Vector sum, Vector a, Vector b) {
  if constexpr (kPerWord<T> == 1) return multiply_add(a, b, sum);
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

// Makes words of the next kPerWord<T> results of `next`.
template <class T, class Next>
inline Vector pack(Next next) {
  const Vector low = next();
  if constexpr (kPerWord<T> == 1) return low;
  const __m512i lane = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i order = _mm512_add_epi32(_mm512_mullo_epi32(lane, _mm512_set1_epi32(0x10001)),
                                         _mm512_set1_epi32(16 << 16));
  return (Vector)_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(next(), low));
}

#else  // AVX2, which has only float32.
using Vector = __m256;
constexpr int kInRegisters = 3;

// Or the compiler loads it again for each product, and loads then set the pace.
inline Vector in_register(Vector x) {
  asm("" : "+x"(x));
  return x;
}
inline Vector splat(float x) { return _mm256_set1_ps(x); }
inline Vector splat_word(int32_t x) { return (Vector)_mm256_set1_epi32(x); }
inline Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
inline Vector nearest(Vector x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
inline Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

constexpr float kVanishes = -127;
inline Vector times_power_of_two(Vector x, Vector whole) {
  const __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(whole), _mm256_set1_epi32(127));
  return x * (Vector)_mm256_slli_epi32(exponent, 23);
}

template <class T>
inline Vector add_products(Vector sum, Vector a, Vector b) {
  return multiply_add(a, b, sum);
}

template <class T, class Next>
inline Vector pack(Next next) {
  return next();
}
#endif
