// Sums. They accumulate in double, so that their error does not grow with the size of a tensor.
#include <numeric>

#include "column_sums.h"
#include "simd.h"
#include "threads.h"

namespace libai {
namespace {

template<typename Term>
double SerialSum(Index begin, Index end, const float* x, Term term) {
  constexpr int kWays = 32;  // independent totals, which the compiler keeps in vectors
  double total = 0;
  if (end - begin >= kWays) {
    double totals[kWays] = {};
    for (; begin + kWays <= end; begin += kWays) {
      // The processor's own prefetcher stops at the end of each page.
      for (int line = 0; line < kWays; line += 16) __builtin_prefetch(x + begin + line + 1024, 0, 2);
      for (int i = 0; i < kWays; ++i) totals[i] += term(x[begin + i]);
    }
    for (const double part : totals) total += part;
  }
  for (; begin < end; ++begin) total += term(x[begin]);
  return total;
}

template<typename Term>
double ThreadedSum(Index n, const float* x, Term term) {
  std::vector<double> parts(n / kBlockElements + 1);
  ForBlocks(n, kBlockElements,
            [&](Index begin, Index end) { parts[begin / kBlockElements] = SerialSum(begin, end, x, term); });
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

void SumStrips(Index outer, Index n, Index inner, const float* x, float* y) {
  constexpr Index kStrip = 256;
  const Index strips = (inner + kStrip - 1) / kStrip;
  ForRows(outer * strips, n * std::min(inner, kStrip), [=](Index task) {
    const Index o = task / strips, first = task % strips * kStrip, width = std::min(kStrip, inner - first);
    double totals[kStrip];
    std::fill_n(totals, width, 0.0);
    for (Index row = o * n; row < (o + 1) * n; ++row) {
      for (Index j = 0; j < width; ++j) totals[j] += x[row * inner + first + j];
    }
    std::copy_n(totals, width, y + o * inner + first);
  });
}

// [outer, n, inner] to [outer, inner].
void SumMiddle(Index outer, Index n, Index inner, const float* x, float* y) {
  const auto itself = [](double v) { return v; };
  if (inner == 1 && outer == 1) {
    *y = ThreadedSum(n, x, itself);
  } else if (inner == 1) {
    ForRows(outer, n, [=](Index row) { y[row] = SerialSum(row * n, (row + 1) * n, x, itself); });
  } else if (outer == 1) {
    SumRows(n, inner, inner, x, y);
  } else {
    SumStrips(outer, n, inner, x, y);
  }
}

}  // namespace

void Sum(const Dims& dims, const std::vector<bool>& reduced, const float* x, float* y) {
  // The last run of reduced axes goes first; what is left of the others is summed by another call.
  Index outer = 1, n = 1, inner = 1;
  size_t axis = dims.size();
  for (; axis > 0 && !reduced[axis - 1]; --axis) inner *= dims[axis - 1];
  for (; axis > 0 && reduced[axis - 1]; --axis) n *= dims[axis - 1];
  for (size_t a = 0; a < axis; ++a) outer *= dims[a];
  if (std::count(reduced.begin(), reduced.begin() + axis, true) == 0) return SumMiddle(outer, n, inner, x, y);

  std::vector<float> partial(outer * inner);
  SumMiddle(outer, n, inner, x, partial.data());
  Dims left(dims.begin(), dims.begin() + axis);
  std::vector<bool> left_reduced(reduced.begin(), reduced.begin() + axis);
  left.push_back(inner);
  left_reduced.push_back(false);
  Sum(left, left_reduced, partial.data(), y);
}

template<typename T>
void SumRows(Index rows, Index n, Index stride, const T* x, float* y) {
  SumColumns<1>(rows, n, [=](Index row, auto i) { return std::array<Floats, 1>{i.Load(x + row * stride)}; }, {y});
}
LIBAI_FOR_BOTH_TYPES(SumRows);

double SumOfPowers(Index n, float power, const float* x) {
  if (power == 2) return ThreadedSum(n, x, [](double v) { return v * v; });
  if (power == 1) return ThreadedSum(n, x, [](double v) { return std::abs(v); });
  if (power == 0) return ThreadedSum(n, x, [](double v) { return double(v != 0); });
  return ThreadedSum(n, x, [=](double v) { return std::pow(std::abs(v), double(power)); });
}

}  // namespace libai
