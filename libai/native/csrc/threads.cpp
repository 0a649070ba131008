#include "threads.h"

#include <pthread.h>

#include <chrono>
#include <thread>

namespace libai {

int thread_count = 1;

void UseThreads(int threads) {
  thread_count = threads;
  // A forked child has no OpenMP workers, and would wait for them for ever.
  pthread_atfork(nullptr, nullptr, [] { thread_count = 1; });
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
