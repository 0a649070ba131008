// The one way in which kernels share work between threads.
#pragma once

#include <xmmintrin.h>

#include <algorithm>

#include "compute.h"

namespace libai {

extern int thread_count;

// Subnormal numbers, such as the decayed moments of an unused embedding, are a hundred times slower.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | kFlushResults | kFlushOperands); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
  const unsigned saved_;
};

constexpr Index kBlockElements = 1 << 15;  // enough work to repay handing it to another thread

// Calls `body(begin, end)` on blocks of `block` items. The blocks do not depend on the number of threads
// or on which thread takes which, so neither does the result.
template<typename Body>
void ForBlocks(Index count, Index block, Body body) {
  const Index blocks = (count + block - 1) / block;
  const auto run = [&](Index b) {
    const FlushSubnormals flush;
    body(b * block, std::min(count, (b + 1) * block));
  };
  if (thread_count == 1 || blocks <= 1) {
    for (Index b = 0; b < blocks; ++b) run(b);
    return;
  }
  // A thread fetches a small share at a time, so that a faster core does more of the work.
  const Index share = std::max<Index>(1, blocks / (16 * thread_count));
#pragma omp parallel for schedule(dynamic, share) num_threads(thread_count)
  for (Index b = 0; b < blocks; ++b) run(b);
}

// Calls `body(row)` for each of `rows` rows of `n` elements.
template<typename Body>
void ForRows(Index rows, Index n, Body body) {
  ForBlocks(rows, std::max<Index>(1, kBlockElements / std::max<Index>(1, n)), [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) body(row);
  });
}

}  // namespace libai
