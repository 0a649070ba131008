#include "threads.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace libai {

int thread_count = 1;

namespace {

// Never destroyed, since OneFlow's threads may outlive the statics.
std::mutex& graph_mutex = *new std::mutex;
std::condition_variable& graph_moved_on = *new std::condition_variable;
bool graph_is_computing = false;

}  // namespace

void UseThreads(int threads) {
  thread_count = threads;
  // A forked child has no other threads. It would wait for ever for OpenMP's workers, or for a lock of theirs.
  pthread_atfork(nullptr, nullptr, [] {
    thread_count = 1;
    new (&graph_mutex) std::mutex;
    new (&graph_moved_on) std::condition_variable;
    graph_is_computing = false;
  });
}

void GraphIsComputing(bool computing) {
  const std::lock_guard<std::mutex> lock(graph_mutex);
  graph_is_computing = computing;
}

void GraphMovedOn() { graph_moved_on.notify_all(); }

// Stands in for sched_yield, on which OneFlow's scheduler spins for as long as a graph or a transfer runs.
// The naps grow with the wait, so a long wait costs few wake-ups and ends at most a few percent late.
// While a graph computes, even those would cost a few percent, and only its other ops can end the wait.
int Nap() {
  using namespace std::chrono;
  constexpr nanoseconds kShortest = microseconds(30), kLongest = microseconds(1000);
  thread_local steady_clock::time_point waiting_since, woke;
  const auto now = steady_clock::now();
  if (now - woke > kShortest) waiting_since = now;  // the caller found work in between
  const nanoseconds nap = std::min(kLongest, std::max<nanoseconds>(kShortest, (now - waiting_since) / 32));
  std::unique_lock<std::mutex> lock(graph_mutex);
  if (graph_moved_on.wait_for(lock, graph_is_computing ? 25 * kLongest : nap) == std::cv_status::no_timeout) {
    waiting_since = steady_clock::now();
  }
  woke = steady_clock::now();
  return 0;
}

}  // namespace libai
