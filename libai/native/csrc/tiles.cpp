#include "tiles.h"

#include <utility>

namespace libai {
namespace {

// MultiplyAdd, with the result in the register of `sum`. Given the choice, a compiler moves the sums around.
LIBAI_INLINE Floats AddInPlace(Floats sum, Floats x, Floats factor) {
#if defined(__AVX2__) && defined(__FMA__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(factor));
  return sum;
#else
  return MultiplyAdd(x, factor, sum);
#endif
}

// A rented core shares its instruction decoder with a stranger's thread. The speed then follows the number of
// instructions, so the loop holds little else than loads and multiplications: it is unrolled, and the compiler is
// told which of the two distances in a is 1.
template<int kRows, int kVectors, bool kTermsAdjoin>
void MultiplyShape(const Tile& t) {
  constexpr int kWidth = kVectors * kLanes, kUnrolled = kRows == kTileRows ? 8 : 1, kHalf = kTileRows / 2;
  Floats sums[kRows][kVectors] = {};
  const Index a_row = kTermsAdjoin ? t.a_row : 1, a_step = t.a_step;
  // An address can hold one or two times a distance, and so two pointers reach all rows.
  const float *upper = t.a, *lower = t.a + kHalf * a_row, *b = t.b;
  const auto add_terms = [&](int count) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int l = 0; l < count; ++l) {
      Floats right[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) right[v] = Whole{l * kWidth + v * kLanes}.Load(b);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        const float* const row = kTermsAdjoin && r >= kHalf ? lower + (r - kHalf) * a_row : upper + r * a_row;
        const Floats left = Splat(row[kTermsAdjoin ? l : 0]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] = AddInPlace(sums[r][v], left, right[v]);
      }
      // The empty instruction keeps the compiler from making a pointer for each row and term, too many for the registers.
      if (!kTermsAdjoin) asm volatile("" : "+r"(upper += a_step));
    }
    if (kTermsAdjoin) upper += count, lower += count;
    b += count * kWidth;
  };
  Index done = 0;
#pragma GCC unroll 1
  for (; done < t.depth % kUnrolled; ++done) add_terms(1);
  // Between runs of terms, a little is fetched from memory: first the tile of c, and all along what comes next.
  constexpr int kRun = kLanes == 16 ? 32 : 64;
  for (int fetched = 0; done < t.depth; done += kRun) {
    for (const int end = std::min(kRows, fetched + kRun / 32); fetched < end; ++fetched) {
      for (int line = 0; line <= kWidth; line += kLine) __builtin_prefetch(t.c + fetched * t.stride + line, 1, 2);
    }
    for (int step = 0; step < 3; ++step) t.ahead->Step();
#pragma GCC unroll 1
    for (const float* end = b + std::min<Index>(kRun, t.depth - done) * kWidth; b != end;) add_terms(kUnrolled);
  }

  const float alpha = t.alpha, beta = t.beta;
  float* const c = t.c;
  const Index stride = t.stride;
  const auto finish = [=](auto i, float* row, Floats sum) __attribute__((always_inline)) {
    i.Store(row, MultiplyAdd(sum, Splat(alpha), beta ? i.Load(row) * beta : Floats{}));
  };
  const uint32_t last = t.columns - (kVectors - 1) * kLanes;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if (v + 1 < kVectors || last == kLanes) finish(Whole{v * kLanes}, c + r * stride, sums[r][v]);
      else finish(Tail{v * kLanes, last}, c + r * stride, sums[r][v]);
    }
  }
}

template<bool kTermsAdjoin, int... kShapes>
void MultiplyAnyShape(const Tile& t, std::integer_sequence<int, kShapes...>) {
  static constexpr void (*kByShape[])(const Tile&) = {
      MultiplyShape<kShapes / kTileVectors + 1, kShapes % kTileVectors + 1, kTermsAdjoin>...};
  kByShape[(t.rows - 1) * kTileVectors + (t.columns - 1) / kLanes](t);
}

}  // namespace

void MultiplyTile(const Tile& t) {
  constexpr std::make_integer_sequence<int, kTileRows * kTileVectors> kShapes{};
  t.a_step == 1 ? MultiplyAnyShape<true>(t, kShapes) : MultiplyAnyShape<false>(t, kShapes);
}

}  // namespace libai
