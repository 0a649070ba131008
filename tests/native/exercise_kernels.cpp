// Calls all of compute.h on odd and empty shapes, for the sanitizers to watch. Each array is a heap block of
// exactly its size: inside OneFlow's memory pool they would not see an overrun.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <random>

#include "compute.h"
#include "exercise_arena.h"
#include "exercise_walk.h"
#include "head.h"
#include "low_rank.h"
#include "many.h"

using namespace libai;

std::mt19937 generator(0);
std::vector<std::shared_ptr<void>> arrays;

Index Pick(std::vector<Index> choices) { return choices[generator() % choices.size()]; }

template<typename T>
T* Array(Index n, int least, int range) {
  T* values = new T[n];
  arrays.emplace_back(values, [](void* p) { delete[] static_cast<T*>(p); });
  for (Index i = 0; i < n; ++i) values[i] = T(least + int(generator() % range));
  return values;
}
float* F(Index n) { return Array<float>(n, -2, 5); }
Bfloat16* H(Index n) {
  auto* values = reinterpret_cast<Bfloat16*>(Array<uint16_t>(n, 0, 1));
  Convert(n, F(n), values);
  return values;
}
float* Perhaps(Index n) { return generator() % 2 ? F(n) : nullptr; }

// In place of the library, which the sanitizers cannot see into.
int PlainGemm(char trans_a, char trans_b, Index m, Index n, Index k, float alpha, const void* left, Index lda,
              const void* right, Index ldb, float beta, float* c, Index ldc) {
  const auto *a = static_cast<const Bfloat16*>(left), *b = static_cast<const Bfloat16*>(right);
  for (int i = 0; i < m; ++i) {
    for (int j = 0; j < n; ++j) {
      float sum = 0;
      for (int l = 0; l < k; ++l) {
        sum += float(a[trans_a == 'N' ? i * lda + l : l * lda + i]) * b[trans_b == 'N' ? l * ldb + j : j * ldb + l];
      }
      c[i * ldc + j] = alpha * sum + (beta ? beta * c[i * ldc + j] : 0);
    }
  }
  return 0;
}
const OneDnn kLibrary{PlainGemm, [] { return 1; }, [](int) {}, 1};

Shard Unsplit(Dims dims) { return {dims, Dims(dims.size()), dims}; }

// `A` makes an array of the activations' type.
template<typename T>
void Activations(Index rows, Index n, T* A(Index)) {
  const Index all = rows * n;
  Gelu(rows, n, A(all), Perhaps(n), A(all));
  GeluGrad(rows, n, A(all), Perhaps(n), A(all), A(all));
  TanhGelu(rows, n, A(all), Perhaps(n), A(all));
  TanhGeluGrad(rows, n, A(all), Perhaps(n), A(all), A(all));
  SwiGlu(all, A(all), A(all), A(all));
  SwiGluGrad(all, A(all), A(all), A(all), A(all), A(all));
  SumRows(rows, n, n, A(all), F(n));
  LayerNorm(rows, n, 1e-5, F(all), Perhaps(n), Perhaps(n), A(all), Perhaps(rows), F(rows));
  Dropout({5, 1, 7, Pick({0, 1 << 30}), 2}, Unsplit({rows, n}), A(all), Perhaps(n), Perhaps(all), A(all));
  CopyRows(rows, n, A(2 * all), 2 * n, A(all), n);
  const Index width = 2 * n + Pick({0, 3});
  Rotate({Unsplit({rows, 2, 3, width}), generator() % 2 ? Array<Index>(2 * rows, -3, 99999) : nullptr, false,
          std::vector<float>(n, 0.1), 2, bool(generator() % 2)}, A(6 * rows * width), A(6 * rows * width));
}

void Rows(Index rows, Index n) {
  generator() % 2 ? Activations(rows, n, F) : Activations(rows, n, H);
  Convert(rows * n, Rounded(rows * n, F(rows * n)).get(), F(rows * n));
  const Index all = rows * n;
  Add(all, {F(all), F(all)}, F(all));
  Add(all, {F(all), F(all), F(all)}, F(all));
  Scale(all, 2, F(all), F(all));
  BiasAdd(rows, n, 1, F(all), F(n), F(all));
  BiasAdd(rows, n, 3, F(3 * all), F(n), F(3 * all));
  Sgd(all, {1, 1, 1, 1, 1}, F(all), F(all));
  Adam(all, {1, 1, 1, 1, 1}, {0.9, 0.9, 1, 1, 1, F(all), F(all), Perhaps(all)}, F(all), F(all));
  AdamOfMany({{{all, F(all)}, F(all), F(all), F(all)}, {{n, F(n)}, F(n), F(n), F(n)}}, {1, 1, 1, 1, 1}, {0.9, 0.9, 1, 1, 1});
  SumsOfSquares({{all, F(all)}, {n, F(n)}}, F(2));
  Momentum(all, 0.9, F(all), F(all), Perhaps(all));
  Orthogonalize({rows, n, Pick({1, 2}), 3, -4, 2, 1e-7}, 2, F(2 * all), F(2 * all));
  Sum({rows, 2, n}, {true, false, true}, F(2 * all), F(2));
  SumOfPowers(all, 2, F(all));
  const NormInput norm{rows, n, F(all), Perhaps(rows), F(rows), F(all)};
  LayerNormGrad(norm, Perhaps(n), Perhaps(all), F(all));
  LayerNormParamGrad(norm, Perhaps(n), Perhaps(n));
  Softmax(rows, n, F(all), F(all));
  SoftmaxGrad(rows, n, F(all), F(all), F(all));
  Permute({rows, 3, n}, {2, 0, 1}, F(3 * all), F(3 * all));
}

void Losses(Index rows, Index classes, Index width) {
  const Index* labels = Array<Index>(rows, -1, classes + 2);  // from unscored to beyond the vocabulary
  auto* summaries = reinterpret_cast<LogitSummary*>(F(3 * rows));
  auto* normalisers = reinterpret_cast<Normaliser*>(F(2 * rows));
  const float* logits = F(rows * classes);
  SummariseLogits(rows, Unsplit({rows, classes}), 1, logits, labels, summaries);
  CrossEntropy(rows, 1, classes, summaries, labels, F(rows), normalisers);
  CrossEntropyGrad(rows, Unsplit({rows, classes}), logits, labels, normalisers, F(rows), F(rows * classes));

  const Matrix weight = generator() % 2 ? Matrix{F(classes * width), width} : Matrix{H(classes * width), width};
  const Head head{rows, width, classes, F(rows * width), weight, Perhaps(classes), labels};
  const auto gradients = [&] {
    return HeadGradients{Perhaps(rows * width), Perhaps(classes * width), Perhaps(classes)};
  };
  HeadLoss(head, nullptr, F(rows), {});
  HeadLoss(head, nullptr, F(rows), gradients());
  const HeadGradients of_sum{F(rows * width), F(classes * width), F(classes)};
  HeadLossGrad(head, Array<float>(rows, 1, Pick({1, 2})), of_sum, generator() % 2 ? of_sum : gradients());
  HeadLogits(head, F(rows * classes));
  HeadLogitsGrad(head, Pick({0, 2}), logits, normalisers, F(rows), gradients());
}

void Adapters(Index rows, Index in, Index heads, Index features) {
  const Index own = heads * features, out = 3 * own;
  AdaptedLayer layer{rows, in, out, heads, 3, F(rows * in), F(out * in), generator() % 2 == 0, {}};
  Index ranks = 0;
  for (const Index part : {0, 2}) {
    const Index rank = Pick({1, 4, 17});
    layer.adapters.push_back({part, rank, 2, F(rank * in), F(own * rank), F(rank * in), F(own * rank)});
    ranks += rank;
  }
  AdaptedProduct(layer, F(rows * ranks), F(rows * out));
  AdaptedProductGrad(layer, F(rows * ranks), F(rows * out), Perhaps(rows * in));
}

template<typename T>
void Attentions(Index batch, Index queries, Index keys, Index groups, Index width, T* A(Index)) {
  const Index members = Pick({1, 2}), heads = groups * members, value_width = Pick({width, 3});
  const Index own = batch * queries * heads, seen = batch * keys * groups;
  const DropoutKey dropout{5, 1, 7, 1 << 30, 2};
  const Index area = heads * queries * keys, mask_rows = Pick({1, queries});
  const Dims shape = generator() % 2 ? Dims{batch, queries, heads, width} : Dims{batch, queries, groups, members, width};
  Attention a{Unsplit(shape), heads, keys, groups, width, value_width, width, value_width,
              A(own * width), A(seen * width), A(seen * value_width), Perhaps(area)};
  a.optional_mask = generator() % 3 ? Array<bool>(batch * mask_rows * keys, 0, Pick({1, 2})) : nullptr;
  a.mask_batch_stride = mask_rows * keys;
  a.mask_query_stride = mask_rows == 1 ? 0 : keys;
  a.causal = queries <= keys && generator() % 2;
  a.window = queries <= keys ? Pick({0, 1, 40}) : 0;
  if (queries <= keys && generator() % 2) {
    Index* ids = Array<Index>(batch * keys, -1, 4);
    if (generator() % 2) std::sort(ids, ids + batch * keys);
    a.optional_segments = ids;
  }
  a.scale = 0.5;
  a.softcap = Pick({0, 2});
  a.optional_dropout = generator() % 2 ? &dropout : nullptr;
  Attend(a, A(own * value_width));
  AttendGrad(a, A(own * value_width),
             {A(own * width), A(seen * width), A(seen * value_width), a.optional_bias ? F(area) : nullptr});
}

void Experts(Index rows, Index out, Index in) {
  const Index counts[] = {rows, 0, 2}, all = rows + 2, each = Pick({1, 3});
  const Groups groups{3, counts, out, in};
  GroupedProduct(groups, true, F(all * in), F(3 * out * in), F(all * out));
  GroupedProduct(groups, false, F(all * out), F(3 * out * in), F(all * in));
  GroupedOuter(groups, F(all * out), F(all * in), F(3 * out * in));
  GroupedProduct(groups, true, H(all * in), H(3 * out * in), H(all * out));
  GroupedProduct(groups, false, H(all * out), H(3 * out * in), F(all * in));
  GroupedOuter(groups, H(all * out), H(all * in), F(3 * out * in));
  const Picks picks{rows, each, in, Array<Index>(rows * each, 0, all)};
  MixRows(picks, F(all * in), Perhaps(rows * each), F(rows * in));
  RowDots(picks, F(all * in), F(rows * in), F(rows * each));
}

// Small whole numbers, whose sums are exact in any order.
void Products(Index m, Index n, Index k) {
  const auto operand = [](Index rows, Index columns, std::vector<float>& values) {
    const int layout = Pick({kPlain, kTransposed});
    const Index lines = layout == kPlain ? rows : columns, length = layout == kPlain ? columns : rows;
    const Index stride = length + Pick({0, 3}), count = lines * length ? (lines - 1) * stride + length : 0;
    const float* wide = F(count);
    auto* narrow = reinterpret_cast<Bfloat16*>(Array<uint16_t>(count, 0, 1));
    for (Index i = 0; i < count; ++i) std::memcpy(narrow + i, reinterpret_cast<const char*>(wide + i) + 2, 2);
    for (Index i = 0; i < rows * columns; ++i) {
      values.push_back(wide[layout == kPlain ? i / columns * stride + i % columns : i % columns * stride + i / columns]);
    }
    return generator() % 2 ? Matrix{wide, stride, layout} : Matrix{narrow, stride, layout};
  };
  std::vector<float> a, b;
  const Product p{m, n, k, 2, operand(m, k, a), operand(k, n, b), float(Pick({0, 1, -1})), F(m * n), n};
  const std::vector<float> before(p.c, p.c + m * n);
  Bfloat16* const rounded = H(m * n);
  MultiplyAndRound({m, n, k, 2, p.a, p.b, 0, nullptr, n}, rounded);
  MultiplyOnThreads(p);
  for (Index i = 0; i < m * n; i += 1 + generator() % 5) {
    float sum = 0;
    for (Index l = 0; l < k; ++l) sum += a[i / n * k + l] * b[l * n + i % n];
    if (p.c[i] != 2 * sum + p.beta * before[i] || std::abs(rounded[i] - 2 * sum) > std::abs(sum) / 128) {
      return void(std::printf("wrong product of %ld x %ld x %ld\n", m, n, k));
    }
  }
}

int main(int argc, char**) {
  UseThreads(2);
  if (argc > 1) Scale(64, 2, F(63), F(64));  // a fault, to show that one would be seen
  for (int round = 0; round < 40; ++round) {
    UseOneDnn(round % 2 ? kLibrary : OneDnn{});
    Products(Pick({0, 1, 7, 17, 53}), Pick({0, 1, 16, 67, 700}), Pick({0, 1, 9, 401}));
    Products(Pick({1, 3, 16, 21}), Pick({5, 33, 64}), Pick({7, 16, 35}));
    arrays.clear();
  }
  for (int round = 0; round < 40; ++round) {
    UseOneDnn(round % 3 ? OneDnn{} : kLibrary);
    Rows(Pick({0, 1, 3, 70}), Pick({0, 1, 7, 16, 33, 257}));
    Losses(Pick({0, 1, 5, 600}), Pick({1, 16, 37}), Pick({1, 9}));
    const auto attend = [](auto make) {
      Attentions(Pick({0, 1, 2}), Pick({0, 1, 33, 130}), Pick({1, 9, 131}), Pick({1, 2}), Pick({1, 5}), make);
    };
    round % 2 ? attend(F) : attend(H);
    Adapters(Pick({0, 1, 40}), Pick({1, 33}), Pick({1, 2}), Pick({1, 7}));
    Experts(Pick({0, 1, 40}), Pick({1, 17}), Pick({1, 33}));
    arrays.clear();
  }
  Products(2100, 2070, 1);  // in pieces along both sides
  SecondsOfProducts(nullptr, 3, 5, 7, 1);
  SecondsOfProducts(&kLibrary, 7, 3, 5, 1);
  if (!ArenaKeepsBlocksApart()) std::puts("the arena mixed up its blocks");
  if (!WalksAddEachTermInOrder()) std::puts("a walk lost or repeated a term");
  for (const Index n : {0, 5, 200001}) {
    float *from = F(n), *to = F(n);
    CopyBytes(to, from, n * sizeof(float));
    if (!std::equal(from, from + n, to)) std::puts("wrong copy");
    FillBytes(to, 0, n * sizeof(float));
    if (std::count(to, to + n, 0.f) != n) std::puts("wrong fill");
  }
  std::puts("no faults");
}
