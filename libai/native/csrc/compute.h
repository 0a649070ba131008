// The arithmetic, on plain contiguous float32 arrays. It knows nothing of OneFlow.
//
// Every function is re-entrant, accepts sizes of zero, and sums in an order that depends on the sizes only.
// A pointer marked "optional" may be null.
#pragma once

#include <cstdint>
#include <vector>

namespace libai {

using Index = int64_t;
using Dims = std::vector<Index>;

// The part of a tensor that this rank holds.
struct Shard {
  Dims whole, begin, size;
  Index slot = 0;  // which of the pieces of the last axis this is
};

// threads.cpp

using Sgemm = void(int order, int trans_a, int trans_b, int m, int n, int k, float alpha, const float* a,
                   int lda, const float* b, int ldb, float beta, float* c, int ldc);
void Configure(int threads, Sgemm* serial_sgemm);
Sgemm ThreadedSgemm;
int Nap();

// elementwise.cpp

void Add(Index n, const std::vector<const float*>& terms, float* y);
void Scale(Index n, float factor, const float* x, float* y);
void BiasAdd(Index outer, Index n, Index inner, const float* x, const float* bias, float* y);
void Gelu(Index rows, Index n, const float* x, const float* optional_bias, float* y);
void GeluGrad(Index rows, Index n, const float* x, const float* optional_bias, const float* dy, float* dx);

struct Update {
  float rate, gradient_scale, l1, l2, decay;
};
struct Moments {
  float beta1, beta2, epsilon, correction1, correction2;
  float *mean, *square, *optional_max_square;
};
void Sgd(Index n, Update update, const float* gradient, float* weight);
void Adam(Index n, Update update, Moments moments, const float* gradient, float* weight);

// reduce.cpp

void Sum(const Dims& dims, const std::vector<bool>& reduced, const float* x, float* y);
double SumOfPowers(Index n, float power, const float* x);  // of the absolute values

// rows.cpp

void LayerNorm(Index rows, Index n, float epsilon, const float* x, const float* optional_weight,
               const float* optional_bias, float* y, float* mean, float* inverse_std);
struct NormInput {
  Index rows, n;
  const float *x, *mean, *inverse_std, *dy;
};
void LayerNormGrad(NormInput in, const float* optional_weight, const float* optional_addend, float* dx);
void LayerNormParamGrad(NormInput in, float* optional_dweight, float* optional_dbias);
void Softmax(Index rows, Index n, const float* x, float* y);
void SoftmaxGrad(Index rows, Index n, const float* y, const float* dy, float* dx);

// Each piece of the vocabulary reports on each token in a slot of its own, and leaves zeros in the others.
struct LogitSummary {
  float max, sum, picked;
};
struct Normaliser {
  float max, log_sum;  // kept apart, since their sum rounds badly when the logits are large
};
void SummariseLogits(Index rows, const Shard& shard, Index slots, const float* logits, const Index* labels,
                     LogitSummary* summaries);
void CrossEntropy(Index rows, Index slots, Index classes, const LogitSummary* summaries, const Index* labels,
                  float* loss, Normaliser* normalisers);
void CrossEntropyGrad(Index rows, const Shard& shard, const float* logits, const Index* labels,
                      const Normaliser* normalisers, const float* dloss, float* dlogits);

// dropout.cpp

struct DropoutKey {
  Index first_sample, rows, stream, threshold;
  float gain;
};
// The factors (0 or gain) of columns [first, first + n) of one line, in a tensor of `lines` lines in all.
void DrawFactors(const DropoutKey& key, Index lines, Index line, Index first, Index n, float* factors);
void Dropout(const DropoutKey& key, const Shard& shard, const float* x, float* y);

// attention.cpp

struct Attention {
  Shard shard;  // of the query: [batch, queries, heads, ...]
  Index keys, width;
  Index pitch;  // floats from one head to the next: width, or 3 * width when packed
  const float *q, *k, *v;
  const bool* optional_mask;
  Index mask_batch_stride, mask_query_stride;
  bool causal;
  float scale;
  const DropoutKey* optional_dropout;
};
void Attend(const Attention& a, float* out);
void AttendGrad(const Attention& a, const float* dout, float* dq, float* dk, float* dv);

}  // namespace libai
