#include "threads.h"

#include <pthread.h>

#include <chrono>
#include <thread>

namespace libai {

int thread_count = 1;
Sgemm* serial_sgemm = nullptr;

void Configure(int threads, Sgemm* sgemm) {
  thread_count = threads;
  serial_sgemm = sgemm;
  // A forked child has no OpenMP workers, and would wait for them for ever.
  pthread_atfork(nullptr, nullptr, [] { thread_count = 1; });
}

// The BLAS runs on one thread and products are cut up here, so that the process has a single pool.
void ThreadedSgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha, const float* a,
                   int lda, const float* b, int ldb, float beta, float* c, int ldc) {
  constexpr double kProductsPerPiece = 1 << 20;
  const Index side = std::max({m, n, 1});
  const double worth = order == kRowMajor ? double(m) * n * k / kProductsPerPiece : 1;
  const Index pieces = std::max(1.0, std::min<double>(thread_count, worth));
  const Index piece = ((side + pieces - 1) / pieces + 15) / 16 * 16;
  ForBlocks(side, piece, [=](Index begin, Index end) {
    if (m >= n) {
      serial_sgemm(order, trans_a, trans_b, std::min<Index>(end - begin, m), n, k, alpha,
                   a + begin * (trans_a == kPlain ? lda : 1), lda, b, ldb, beta, c + begin * ldc, ldc);
    } else {
      serial_sgemm(order, trans_a, trans_b, m, end - begin, k, alpha, a, lda,
                   b + begin * (trans_b == kPlain ? 1 : ldb), ldb, beta, c + begin, ldc);
    }
  });
}

// Stands in for sched_yield, on which OneFlow's scheduler spins for as long as a graph or a transfer runs.
// The naps grow with the wait, so a long wait costs few wake-ups and ends at most a few percent late.
int Nap() {
  using namespace std::chrono;
  constexpr nanoseconds kShortest = microseconds(30), kLongest = microseconds(1000);
  thread_local steady_clock::time_point waiting_since, woke;
  const auto now = steady_clock::now();
  if (now - woke > kShortest) waiting_since = now;  // the caller found work in between
  std::this_thread::sleep_for(
      std::min(kLongest, std::max<nanoseconds>(kShortest, (now - waiting_since) / 32)));
  woke = steady_clock::now();
  return 0;
}

}  // namespace libai
