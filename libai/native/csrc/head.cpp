// A language model's head and its cross-entropy. Tokens that are not scored cost nothing.
//
// HeadLoss takes a chunk of tokens at a time, so that the logits of a whole batch never exist, and makes the
// gradients in the forward pass. HeadLogits keeps the logits instead, and their gradient never exists as a whole.
#include <atomic>
#include <cstdlib>

#include "head.h"
#include "simd.h"
#include "threads.h"

namespace libai {
namespace {

// Every chunk reads the weights again, which costs about as much as 10 more tokens.
constexpr Index kMostRows = 512, kLeastRows = 128, kMostLogits = 1 << 25;
// Every block of classes reads the tokens and their gradients again.
constexpr Index kLeastClasses = 512, kLogitsInBlock = 1 << 21;

// Scratch that is kept for the next call, since fresh pages take 1% of GPT-2's step. A graph's peak memory stays
// the same, since the graph holds on to its own buffers too.
class Buffer {
 public:
  explicit Buffer(Index floats) : block_(spare_.exchange(nullptr)) {
    if (block_ && block_->floats >= floats) return;
    std::free(block_);
    block_ = static_cast<Block*>(Allocate(alignof(Block), sizeof(Block) + floats * sizeof(float)));
    if (!block_) throw std::bad_alloc();
    block_->floats = floats;
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(spare_.exchange(block_)); }
  float* get() const { return reinterpret_cast<float*>(block_ + 1); }

 private:
  struct alignas(64) Block {
    Index floats;  // that follow it
  };
  static std::atomic<Block*> spare_;
  Block* block_;
};
std::atomic<Buffer::Block*> Buffer::spare_{nullptr};

// Aligned, and seldom a power of two, which would thrash the cache.
Index StrideFor(Index columns) { return columns / 16 * 16 + 16; }

std::vector<Index> ScoredRows(const Head& h) {
  std::vector<Index> scored;
  for (Index row = 0; row < h.rows; ++row) {
    if (h.labels[row] >= 0) scored.push_back(row);
  }
  return scored;
}

void ClearUnscored(const Head& h, Index width, float* optional_rows) {
  for (Index row = 0; optional_rows && row < h.rows; ++row) {
    if (h.labels[row] < 0) std::fill_n(optional_rows + row * width, width, 0.f);
  }
}

void ClearTables(const Head& h, HeadGradients g) {
  if (g.dweight) Clear(h.classes * h.width, g.dweight);
  if (g.optional_dbias) Clear(h.classes, g.optional_dbias);
}

// Rows of scratch, as the operand of a product. In bfloat16, each takes the first half of its place.
Matrix Operand(const Head& h, const float* rows, Index stride) {
  return h.weight.narrow ? Matrix{reinterpret_cast<const Bfloat16*>(rows), 2 * stride} : Matrix{rows, stride};
}

// Stores one such row. `values` may be that row itself.
void StoreOperand(const Head& h, Index n, const float* values, float* row) {
  if (h.weight.narrow) return Along(0, n, [=](auto i) { i.Store(reinterpret_cast<Bfloat16*>(row), i.Load(values)); });
  if (values != row) std::copy_n(values, n, row);
}

void SumOperandRows(Index rows, Index n, Matrix x, float* sums) {
  if (x.narrow) return SumRows(rows, n, x.stride, static_cast<const Bfloat16*>(x.data), sums);
  SumRows(rows, n, x.stride, static_cast<const float*>(x.data), sums);
}

void PickTokens(const Head& h, Index rows, const Index* at, float* picked) {
  ForRows(rows, h.width, [&](Index r) { StoreOperand(h, h.width, h.x + at[r] * h.width, picked + r * h.width); });
}

void PlaceRows(Index rows, const Index* at, Index width, const float* picked, float* all) {
  ForRows(rows, width, [=](Index r) { std::copy_n(picked + r * width, width, all + at[r] * width); });
}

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
  const std::vector<Index> scored = ScoredRows(h);
  ClearUnscored(h, 1, loss);
  ClearUnscored(h, h.width, g.dx);
  if (scored.empty()) return ClearTables(h, g);
  if (g.optional_dbias) Clear(h.classes, g.optional_dbias);

  const Index count = scored.size(), width = h.width, classes = h.classes, stride = StrideFor(classes);
  const Index most = std::max(kLeastRows, std::min(kMostRows, kMostLogits / std::max<Index>(1, classes)));
  const Index chunks = (count + most - 1) / most, chunk = (count + chunks - 1) / chunks;
  const Buffer scratch(chunk * (stride + width) + classes);
  float *logits = scratch.get(), *tokens = logits + chunk * stride, *sums = tokens + chunk * width;
  const Matrix weight = h.weight, x = Operand(h, tokens, width), dlogits = Operand(h, logits, stride);
  const bool trains = g.dx || g.dweight || g.optional_dbias;
  const float one = 1;

  for (Index first = 0; first < count; first += chunk) {
    const Index rows = std::min(chunk, count - first), *at = scored.data() + first;
    PickTokens(h, rows, at, tokens);
    MultiplyOnThreads({rows, classes, width, 1, x, weight.T(), 0, logits, stride});
    ForRows(rows, classes, [&](Index r) {
      const float* factor = !trains ? nullptr : dloss ? dloss + at[r] : &one;
      const float value = ScoreToken(h, h.labels[at[r]], factor, logits + r * stride);
      if (loss) loss[at[r]] = value;
      std::fill(logits + r * stride + classes, logits + (r + 1) * stride, 0.f);
      if (trains) StoreOperand(h, classes, logits + r * stride, logits + r * stride);
    });
    if (g.dweight) {
      MultiplyOnThreads({classes, width, rows, 1, dlogits.T(), x, first ? 1.f : 0.f, g.dweight, width});
    }
    if (g.dx) {
      MultiplyOnThreads({rows, width, classes, 1, dlogits, weight, 0, tokens, width});
      PlaceRows(rows, at, width, tokens, g.dx);
    }
    if (g.optional_dbias) {
      SumOperandRows(rows, classes, dlogits, sums);
      Add(classes, {g.optional_dbias, sums}, g.optional_dbias);
    }
  }
}

void HeadLossGrad(const Head& h, const float* dloss, HeadGradients of_sum, HeadGradients g) {
  if (g.dx) {
    ForRows(h.rows, h.width, [&](Index row) {
      const float *in = of_sum.dx + row * h.width, factor = h.labels[row] < 0 ? 0 : dloss[row];
      Along(0, h.width, [&](auto i) { i.Store(g.dx + row * h.width, i.Load(in) * factor); });
    });
  }
  if (!g.dweight && !g.optional_dbias) return;
  const std::vector<Index> scored = ScoredRows(h);
  const float scale = scored.empty() ? 0 : dloss[scored[0]];
  for (const Index row : scored) {
    // A sum over tokens that weigh differently cannot be had from their plain sum.
    if (dloss[row] != scale) return HeadLoss(h, dloss, nullptr, {nullptr, g.dweight, g.optional_dbias});
  }
  if (g.dweight) Scale(h.classes * h.width, scale, of_sum.dweight, g.dweight);
  if (g.optional_dbias) Scale(h.classes, scale, of_sum.optional_dbias, g.optional_dbias);
}

void HeadLogits(const Head& h, float* logits) {
  const std::vector<Index> scored = ScoredRows(h);
  const Index count = scored.size(), classes = h.classes;
  const Buffer tokens(count * h.width);
  PickTokens(h, count, scored.data(), tokens.get());
  MultiplyOnThreads({count, classes, h.width, 1, Operand(h, tokens.get(), h.width), h.weight.T(), 0, logits, classes});
  if (count == h.rows && !h.optional_bias) return;
  // Each row moves down to its token's place. The last goes first, so that none is overwritten before it has moved.
  ForBlocks(classes, kLeastClasses, [&](Index begin, Index end) {
    for (Index r = count - 1; r >= 0; --r) {
      Along(begin, end, [&](auto i) {
        const Floats product = i.Load(logits + r * classes);
        i.Store(logits + scored[r] * classes, h.optional_bias ? product + i.Load(h.optional_bias) : product);
      });
    }
  });
}

void HeadLogitsGrad(const Head& h, Index first_class, const float* logits, const Normaliser* normalisers,
                    const float* dloss, HeadGradients g) {
  const std::vector<Index> scored = ScoredRows(h);
  ClearUnscored(h, h.width, g.dx);
  if (scored.empty()) return ClearTables(h, g);

  const Index count = scored.size(), width = h.width;
  const Index block = std::max(kLeastClasses, kLogitsInBlock / count / kLeastClasses * kLeastClasses);
  const Index stride = StrideFor(std::min(block, h.classes));
  const Buffer scratch(count * (stride + 2 * width));
  float *dblock = scratch.get(), *tokens = dblock + count * stride, *dtokens = tokens + count * width;
  const Matrix x = Operand(h, tokens, width), dlogits = Operand(h, dblock, stride);
  if (g.dweight) PickTokens(h, count, scored.data(), tokens);
  Clear(count * width, dtokens);

  for (Index first = 0; first < h.classes; first += block) {
    const Index n = std::min(block, h.classes - first);
    ForRows(count, n, [&](Index r) {
      const Index row = scored[r], column = h.labels[row] - first_class - first;
      const float *in = logits + row * h.classes + first, max = normalisers[row].max;
      const float factor = dloss[row] * std::exp(-normalisers[row].log_sum);
      float* const out = dblock + r * stride;
      Along(0, n, [=](auto i) { i.Store(out, Exp(i.Load(in) - max) * factor); });
      if (column >= 0 && column < n) out[column] -= dloss[row];
      StoreOperand(h, n, out, out);
    });
    if (g.dweight) {
      MultiplyOnThreads({n, width, count, 1, dlogits.T(), x, 0, g.dweight + first * width, width});
    }
    if (g.dx) {
      MultiplyOnThreads({count, width, n, 1, dlogits, h.weight.Beyond(first, 0), 1, dtokens, width});
    }
    if (g.optional_dbias) SumOperandRows(count, n, dlogits, g.optional_dbias + first);
  }
  if (g.dx) PlaceRows(count, scored.data(), width, dtokens, g.dx);
}

}  // namespace libai
