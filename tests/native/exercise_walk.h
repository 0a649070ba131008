// Lets a few walks advance and take from each other in a random order, as threads of any speeds would.
#pragma once

#include <random>
#include <vector>

#include "walk.h"

// Whether every element got each of its terms once and in order, and every way of giving work away was used.
inline bool WalksAddEachTermInOrder() {
  using namespace libai;
  std::mt19937 generator(0);
  int gave_columns = 0, gave_waiting_rows = 0, gave_done_rows = 0;
  for (int round = 0; round < 300; ++round) {
    const Index m = 1 + generator() % 700, n = 1 + generator() % 7, k = 1 + generator() % 9;
    std::vector<Index> added(m * n);
    std::vector<Walk> walks(4, Walk({0, m}, {0, n}, {0, k}, 1 + generator() % 4, 1 + generator() % 4));
    std::vector<bool> busy{true, false, false, false};
    while (std::count(busy.begin(), busy.end(), true)) {
      const size_t own = generator() % 4, other = generator() % 4;
      Walk& walk = walks[own];
      if (!busy[own]) {
        if (!busy[other] || generator() % 8 || !walks[other].GiveTo(walk)) continue;
        busy[own] = true;
        const Walk& giver = walks[other];
        ++(walk.columns.begin != giver.columns.begin ? gave_columns
           : walk.terms.begin == giver.terms.begin   ? gave_waiting_rows
                                                     : gave_done_rows);
        continue;
      }
      // A step counts as done only when the next begins, since until then its thread may still be at it.
      for (Index row = walk.strip.begin; row < walk.strip.end; ++row) {
        for (Index j = walk.columns.begin; j < walk.columns.end; ++j) added[row * n + j] = walk.terms.end;
      }
      busy[own] = walk.NextStrip();
      for (Index row = walk.strip.begin; busy[own] && row < walk.strip.end; ++row) {
        for (Index j = walk.columns.begin; j < walk.columns.end; ++j) {
          if (added[row * n + j] != walk.terms.begin) return false;
          added[row * n + j] = -1;
        }
      }
    }
    if (std::count(added.begin(), added.end(), k) != m * n) return false;
  }
  return gave_columns && gave_waiting_rows && gave_done_rows;
}
