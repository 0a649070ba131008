// A language model's head and its cross-entropy, a chunk of tokens at a time, so that the logits of a whole
// batch never exist. Tokens that are not scored cost nothing.
#include <memory>

#include "simd.h"
#include "threads.h"

namespace libai {
namespace {

// Every chunk reads the weights again, which costs about as much as 10 more tokens.
constexpr Index kMostRows = 512, kLeastRows = 128, kMostLogits = 1 << 25;

// Returns the token's loss. With `factor`, turns the logits into that multiple of their gradient.
float ScoreToken(const Head& h, Index label, const float* factor, float* x) {
  const Index n = h.classes;
  if (h.optional_bias) Along(0, n, [&](auto i) { i.Store(x, i.Load(x) + i.Load(h.optional_bias)); });
  const float picked = label < n ? x[label] : NAN, max = MaxOf(n, x);
  const float sum = SumAlong(n, [=](auto i) {
    const Floats e = Exp(i.Load(x) - max);
    i.Store(x, e);
    return e;
  });
  if (factor) {
    Along(0, n, [=, scale = label < n ? *factor / sum : NAN](auto i) { i.Store(x, i.Load(x) * scale); });
    if (label < n) x[label] -= *factor;
  }
  return max - picked + std::log(sum);
}

}  // namespace

void HeadLoss(const Head& h, const float* dloss, float* loss, HeadGradients g) {
  std::vector<Index> scored;
  for (Index row = 0; row < h.rows; ++row) {
    if (h.labels[row] >= 0) {
      scored.push_back(row);
    } else {
      if (loss) loss[row] = 0;
      if (g.dx) std::fill_n(g.dx + row * h.width, h.width, 0.f);
    }
  }
  if (g.optional_dbias) std::fill_n(g.optional_dbias, h.classes, 0.f);
  if (scored.empty()) return void(std::fill_n(g.dweight, g.dweight ? h.classes * h.width : 0, 0.f));

  const Index count = scored.size(), width = h.width, classes = h.classes;
  const Index most = std::max(kLeastRows, std::min(kMostRows, kMostLogits / std::max<Index>(1, classes)));
  const Index chunks = (count + most - 1) / most, chunk = (count + chunks - 1) / chunks;
  const Index stride = classes / 16 * 16 + 16;  // aligned, and seldom a power of two, which would thrash the cache
  const std::unique_ptr<float, void (*)(void*)> scratch(
      static_cast<float*>(Allocate(64, (chunk * (stride + width) + classes) * sizeof(float))), std::free);
  if (!scratch) throw std::bad_alloc();
  float *logits = scratch.get(), *tokens = logits + chunk * stride, *sums = tokens + chunk * width;
  const Matrix weight{h.weight, width}, x{tokens, width}, dlogits{logits, stride};
  const float one = 1;

  for (Index first = 0; first < count; first += chunk) {
    const Index rows = std::min(chunk, count - first), *at = scored.data() + first;
    ForRows(rows, width, [&](Index r) { std::copy_n(h.x + at[r] * width, width, tokens + r * width); });
    MultiplyOnThreads({rows, classes, width, 1, x, weight.T(), 0, logits, stride});
    ForRows(rows, classes, [&](Index r) {
      const float* factor = !g.dweight ? nullptr : dloss ? dloss + at[r] : &one;
      const float value = ScoreToken(h, h.labels[at[r]], factor, logits + r * stride);
      if (loss) loss[at[r]] = value;
      std::fill(logits + r * stride + classes, logits + (r + 1) * stride, 0.f);
    });
    if (!g.dweight) continue;
    MultiplyOnThreads({classes, width, rows, 1, dlogits.T(), x, first ? 1.f : 0.f, g.dweight, width});
    MultiplyOnThreads({rows, width, classes, 1, dlogits, weight, 0, tokens, width});
    ForRows(rows, width, [&](Index r) { std::copy_n(tokens + r * width, width, g.dx + at[r] * width); });
    if (g.optional_dbias) {
      SumRows(rows, classes, stride, logits, sums);
      Add(classes, {g.optional_dbias, sums}, g.optional_dbias);
    }
  }
}

void HeadLossGrad(const Head& h, const float* dloss, HeadGradients of_sum, HeadGradients g) {
  const float* factor = nullptr;
  for (Index row = 0; row < h.rows; ++row) {
    if (h.labels[row] < 0) continue;
    if (factor && *factor != dloss[row]) return HeadLoss(h, dloss, nullptr, g);  // tokens weigh differently
    factor = dloss + row;
  }
  const float scale = factor ? *factor : 0;
  Scale(h.rows * h.width, scale, of_sum.dx, g.dx);
  Scale(h.classes * h.width, scale, of_sum.dweight, g.dweight);
  if (g.optional_dbias) Scale(h.classes, scale, of_sum.optional_dbias, g.optional_dbias);
}

}  // namespace libai
