// The innermost loop of a matrix product: one tile of the result, summed in registers.
#pragma once

#include "simd.h"

namespace libai {

// A tile fills three quarters of the vector registers.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2, kPanel = kTileVectors * kLanes;
constexpr int kLine = 16;  // floats in a cache line

// Asks for a part of a matrix that will be needed soon, a little at a time, so that memory works while tiles compute.
struct Prefetcher {
  const char* line;
  Index lines, length, stride;  // the last two in bytes
  Index at = 0;

  LIBAI_INLINE void Step() {
    if (lines <= 0) return;
    __builtin_prefetch(line + at, 0, 2);
    __builtin_prefetch(line + at + 64, 0, 2);
    if ((at += 128) >= length) at = 0, line += stride, --lines;
  }
};

// c = alpha a b + beta c, for up to kTileRows rows and kPanel columns.
struct Tile {
  Index rows, columns, depth;
  const float* a;
  Index a_row, a_step;  // floats from one row of a to the next, and from one term to the next. One of them is 1
  const float* b;  // its rows lie side by side, each padded to whole vectors
  float alpha, beta;
  float* c;
  Index stride;
  Prefetcher* ahead;
};

void MultiplyTile(const Tile& t);

}  // namespace libai
