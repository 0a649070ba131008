// The arithmetic, on plain contiguous arrays. It knows nothing of OneFlow.
//
// It computes in float32. Where a function takes a type T, that is float or Bfloat16, and results are rounded to it.
// Every function is re-entrant, accepts sizes of zero, and sums in an order that depends on the sizes only.
// A pointer marked "optional" may be null.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

namespace libai {

using Index = int64_t;
using Dims = std::vector<Index>;

// The upper half of a float32.
struct Bfloat16 {
  uint16_t bits;
  operator float() const {
    const uint32_t wide = uint32_t(bits) << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};

// Compiles a function of T for both types.
#define LIBAI_FOR_BOTH_TYPES(function)                \
  template decltype(function<float>) function<float>; \
  template decltype(function<Bfloat16>) function<Bfloat16>

// The part of a tensor that this rank holds.
struct Shard {
  Dims whole, begin, size;
  Index slot = 0;  // which of the pieces of the last axis this is
};

// threads.cpp

void UseThreads(int threads);
int Nap();
void GraphIsComputing(bool computing);
void GraphMovedOn();  // it has run an op that passes data on or signals its end

// memory.cpp

void* Allocate(size_t alignment, size_t bytes);  // as aligned_alloc
float* Scratch(Index floats);                    // the calling thread's own, until it asks again
template<typename T>
void CopyRows(Index rows, Index n, const T* x, Index x_stride, T* y, Index y_stride);
void Clear(Index n, float* y);
void* CopyBytes(void* to, const void* from, size_t bytes);  // as memcpy
void* FillBytes(void* to, int byte, size_t bytes);          // as memset
void Permute(const Dims& dims, const std::vector<int32_t>& order, const float* x, float* y);

// products.cpp

constexpr int kRowMajor = 101, kPlain = 111, kTransposed = 112;  // CBLAS's codes
int64_t OperationsSoFar();  // floating-point operations in products
void CountOperations(int64_t count);  // for a product that does not go through the functions below

struct Matrix {
  Matrix(const float* data, Index stride, int layout = kPlain) : data(data), stride(stride), layout(layout) {}
  Matrix(const Bfloat16* data, Index stride, int layout = kPlain)
      : data(data), stride(stride), layout(layout), narrow(true) {}
  Matrix T() const {
    Matrix other = *this;
    other.layout = kTransposed;
    return other;
  }
  // Without the first `rows` rows and `columns` columns.
  Matrix Beyond(Index rows, Index columns) const {
    const Index skipped = layout == kPlain ? rows * stride + columns : columns * stride + rows;
    Matrix rest = *this;
    rest.data = static_cast<const char*>(data) + skipped * (narrow ? sizeof(Bfloat16) : sizeof(float));
    return rest;
  }
  const void* data;
  Index stride;
  int layout;
  bool narrow = false;  // whether the elements are bfloat16
};
// c = alpha a b + beta c, where c is m x n and k is summed over.
struct Product {
  Index m, n, k;
  float alpha;
  Matrix a, b;
  float beta;
  float* c;
  Index stride;
};
void Multiply(const Product& p);  // on the calling thread
void MultiplyOnThreads(const Product& p);
void MultiplyAllOnThreads(const std::vector<Product>& products);  // side by side, so their results must not overlap
const char* VectorInstructions();  // the name of those that the kernels were compiled for

// bfloat16_products.cpp

template<typename From, typename To>
void Convert(Index n, const From* x, To* y);
std::shared_ptr<const Bfloat16> Rounded(Index n, const float* x);

struct OneDnn {
  int (*gemm)(char trans_a, char trans_b, Index m, Index n, Index k, float alpha, const void* a, Index a_stride,
              const void* b, Index b_stride, float beta, float* c, Index c_stride);  // null if it is not to be used
  int (*get_threads)();
  void (*set_threads)(int);
  Index shortest_side;  // of the products that it is given; at least 1
};
void UseOneDnn(OneDnn library);
bool MultiplyInBfloat16(const Product& p);  // on the threads. False, with nothing done, unless oneDNN takes it
void MultiplyMixed(const Product& p);       // as Multiply, but by oneDNN if that takes it
void MultiplyAndRound(const Product& p, Bfloat16* c);  // on the threads, into `c` and not p.c. beta is 0
// The calling thread's time for a layer's products, in float32 or by the library. Negative if that refuses them.
double SecondsOfProducts(const OneDnn* optional_library, Index m, Index n, Index k, int repeats);

// elementwise.cpp

void Add(Index n, const std::vector<const float*>& terms, float* y);
void Scale(Index n, float factor, const float* x, float* y);
void BiasAdd(Index outer, Index n, Index inner, const float* x, const float* bias, float* y);
template<typename T>
void Gelu(Index rows, Index n, const T* x, const float* optional_bias, T* y);
template<typename T>
void GeluGrad(Index rows, Index n, const T* x, const float* optional_bias, const T* dy, T* dx);
template<typename T>
void TanhGelu(Index rows, Index n, const T* x, const float* optional_bias, T* y);
template<typename T>
void TanhGeluGrad(Index rows, Index n, const T* x, const float* optional_bias, const T* dy, T* dx);
template<typename T>
void SwiGlu(Index n, const T* gate, const T* up, T* y);
template<typename T>
void SwiGluGrad(Index n, const T* gate, const T* up, const T* dy, T* dgate, T* dup);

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
template<typename T>
void SumRows(Index rows, Index n, Index stride, const T* x, float* y);
double SumOfPowers(Index n, float power, const float* x);  // of the absolute values

// rows.cpp

// Without a place for the means, rows are not centred: that is the RMS norm.
template<typename T>
void LayerNorm(Index rows, Index n, float epsilon, const float* x, const float* optional_weight,
               const float* optional_bias, T* y, float* optional_mean, float* inverse_std);
struct NormInput {
  Index rows, n;
  const float *x, *optional_mean, *inverse_std, *dy;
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

// head.cpp

struct Head {
  Index rows, width, classes;
  const float* x;
  Matrix weight;  // if it is bfloat16, the products' other operands are rounded too
  const float* optional_bias;
  const Index* labels;
};
struct HeadGradients {
  float *dx, *dweight, *optional_dbias;  // each is null if it is not wanted
};
// Each token's loss, and the gradients of their sum, which `optional_dloss` weights.
void HeadLoss(const Head& h, const float* optional_dloss, float* optional_loss, HeadGradients gradients);
void HeadLossGrad(const Head& h, const float* dloss, HeadGradients of_sum, HeadGradients gradients);

// experts.cpp

// A stack of `count` matrices [out, in], and how many consecutive rows belong to each.
struct Groups {
  Index count;
  const Index* rows;
  Index out, in;
};
template<typename T, typename Result>
void GroupedProduct(const Groups& g, bool transposed, const T* x, const T* weight, Result* y);
template<typename T>
void GroupedOuter(const Groups& g, const T* dy, const T* x, float* dweight);
// For each of `rows` rows of a result, the numbers of `each` rows of x. `each` is at least 1.
struct Picks {
  Index rows, each, width;
  const Index* index;
};
void MixRows(const Picks& p, const float* x, const float* optional_weights, float* y);
void RowDots(const Picks& p, const float* x, const float* dy, float* dweights);

// muon.cpp

// momentum = keep * momentum + (1 - keep) * gradient. `optional_ahead` gets the result of doing that again.
void Momentum(Index n, float keep, const float* gradient, float* momentum, float* optional_ahead);
// A matrix is divided by its norm, and then each step takes every singular value s to a s + b s^3 + c s^5.
struct NewtonSchulz {
  Index rows, columns, steps;
  float a, b, c;
  double least_norm;
};
void Orthogonalize(const NewtonSchulz& s, Index matrices, const float* x, float* y);

// rotary.cpp

struct Rotation {
  Shard shard;  // of x: [batch, length, heads, width]
  const Index* optional_positions;
  bool shared_positions;     // one row of them serves every sample
  std::vector<float> rates;  // the angle of each pair of features at position 1; later features are copied
  float scale;
  bool interleaved;  // a pair is two neighbours, and not features i and i + rates.size()
};
template<typename T>
void Rotate(const Rotation& r, const T* x, T* y);

// dropout.cpp

struct DropoutKey {
  Index first_sample, rows, stream, threshold;
  float gain;
};
// The factors (0 or gain) of columns [first, first + n) of one line, in a tensor of `lines` lines in all.
void DrawFactors(const DropoutKey& key, Index lines, Index line, Index first, Index n, float* factors);
// y = residual + dropout(x + bias). A key with a threshold of 0 drops nothing.
template<typename T>
void Dropout(const DropoutKey& key, const Shard& shard, const T* x, const float* optional_bias,
             const float* optional_residual, T* y);

// fixed_point.cpp

// sums += x * scale, rounded to whole numbers. False, with `sums` spoilt, unless every |x| is below `limit`.
bool AddRounded(Index n, const float* x, float scale, float limit, int64_t* sums);
void TakeRounded(Index n, int64_t* sums, float scale, float* y);  // y = sums / scale, and then sums = 0

// attention.cpp

struct Attention {
  Shard shard;                // of the query: [batch, queries, heads, ...], where the heads may be two axes
  Index heads, keys, groups;  // `groups` heads of keys and values
  Index width, value_width;
  Index pitch, value_pitch;  // elements from one head to the next: the width, or 3 * width when packed
  const void *q, *k, *v;     // of type T
  const float* optional_bias;
  const bool* optional_mask;
  Index mask_batch_stride, mask_query_stride;
  const Index* optional_segments;  // [batch, keys]
  bool causal;
  Index window;          // 0 for none
  float scale, softcap;  // a softcap of 0 is none
  const DropoutKey* optional_dropout;
};
template<typename T>
struct AttentionGradients {
  T *dq, *dk, *dv;
  float* optional_dbias;
};
// All products take their operands in T: the weights and the scores' gradients too.
template<typename T>
void Attend(const Attention& a, T* out);
template<typename T>
void AttendGrad(const Attention& a, const T* dout, AttentionGradients<T> gradients);

}  // namespace libai
