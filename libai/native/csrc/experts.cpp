// The arithmetic of a mixture of experts, whose rows are sorted by expert.
#include <utility>

#include "simd.h"
#include "threads.h"

namespace libai {
namespace {

// Each product's `c` is left null: the results follow one another in `y`.
void MultiplyInto(std::vector<Product> products, float* y) {
  for (Product& p : products) p.c = std::exchange(y, y + p.m * p.n);
  MultiplyAllOnThreads(products);
}
void MultiplyInto(const std::vector<Product>& products, Bfloat16* y) {
  for (const Product& p : products) MultiplyAndRound(p, std::exchange(y, y + p.m * p.n));
}

}  // namespace

template<typename T, typename Result>
void GroupedProduct(const Groups& g, bool transposed, const T* x, const T* weight, Result* y) {
  const Index k = transposed ? g.in : g.out, n = transposed ? g.out : g.in;
  std::vector<Product> products;
  for (Index group = 0, row = 0; group < g.count; row += g.rows[group++]) {
    const Matrix w{weight + group * g.out * g.in, g.in};
    if (g.rows[group]) products.push_back({g.rows[group], n, k, 1, {x + row * k, k}, transposed ? w.T() : w, 0, nullptr, n});
  }
  MultiplyInto(products, y);
}
template void GroupedProduct(const Groups&, bool, const float*, const float*, float*);
template void GroupedProduct(const Groups&, bool, const Bfloat16*, const Bfloat16*, float*);
template void GroupedProduct(const Groups&, bool, const Bfloat16*, const Bfloat16*, Bfloat16*);

template<typename T>
void GroupedOuter(const Groups& g, const T* dy, const T* x, float* dweight) {
  std::vector<Product> products;
  for (Index group = 0, row = 0; group < g.count; row += g.rows[group++]) {
    float* const own = dweight + group * g.out * g.in;
    const Matrix left{dy + row * g.out, g.out}, right{x + row * g.in, g.in};
    if (g.rows[group]) products.push_back({g.out, g.in, g.rows[group], 1, left.T(), right, 0, own, g.in});
    else Clear(g.out * g.in, own);
  }
  MultiplyAllOnThreads(products);
}
LIBAI_FOR_BOTH_TYPES(GroupedOuter);

void MixRows(const Picks& p, const float* x, const float* optional_weights, float* y) {
  ForRows(p.rows, p.each * p.width, [&](Index row) {
    float* const out = y + row * p.width;
    for (Index first = row * p.each, at = first; at < first + p.each; ++at) {
      const float *in = x + p.index[at] * p.width, weight = optional_weights ? optional_weights[at] : 1;
      if (at == first) Along(0, p.width, [=](auto i) { i.Store(out, i.Load(in) * weight); });
      else Along(0, p.width, [=](auto i) { i.Store(out, i.Load(out) + i.Load(in) * weight); });
    }
  });
}

void RowDots(const Picks& p, const float* x, const float* dy, float* dweights) {
  ForRows(p.rows * p.each, p.width, [&](Index at) {
    const float *picked = x + p.index[at] * p.width, *own = dy + at / p.each * p.width;
    dweights[at] = SumAlong(p.width, [=](auto i) { return i.Load(picked) * i.Load(own); });
  });
}

}  // namespace libai
