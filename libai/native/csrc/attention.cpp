// Attention in tiles of queries. The backward pass computes each tile's weights again, so nothing of size
// queries x keys is ever stored.
#include "simd.h"
#include "threads.h"

namespace libai {
namespace {

constexpr float kMaskedScore = -10000;

struct Matrix {
  const float* data;
  Index stride;
  int layout = kPlain;
  Matrix T() const { return {data, stride, kTransposed}; }
};

// c = alpha a b + beta c, where c is m x n and k is summed over.
void Multiply(Index m, Index n, Index k, float alpha, Matrix a, Matrix b, float beta, float* c,
              Index stride) {
  serial_sgemm(kRowMajor, a.layout, b.layout, m, n, k, alpha, a.data, a.stride, b.data, b.stride, beta, c,
               stride);
}

float* Scratch(Index floats) {
  thread_local std::vector<float> buffer;
  if (Index(buffer.size()) < floats + kLanes) buffer.resize(floats + kLanes);
  const auto address = reinterpret_cast<uintptr_t>(buffer.data());
  return buffer.data() + -address % sizeof(Floats) / sizeof(float);
}

// Short tiles skip more of a short causal sequence; tall ones read long keys fewer times.
Index TileRows(const Attention& a) { return a.causal && a.keys <= 256 ? 32 : 64; }

// Queries [first, first + rows) of one head of one sample.
struct Tile {
  const Attention& a;
  const Index sample, head, first;
  const Index queries = a.shard.size[1], heads = a.shard.size[2];
  const Index rows = std::min(TileRows(a), queries - first);
  const Index keys = Visible(rows - 1);  // the later ones are hidden from the whole tile
  const Index stride = (keys + kLanes - 1) / kLanes * kLanes;  // of the tile's own matrices
  const Index in_stride = heads * a.pitch, out_stride = heads * a.width;
  const Index query_at = ((sample * queries + first) * heads + head) * a.pitch;
  const Index key_at = (sample * a.keys * heads + head) * a.pitch;
  const Index out_at = ((sample * queries + first) * heads + head) * a.width;
  const Matrix q{a.q + query_at, in_stride}, k{a.k + key_at, in_stride}, v{a.v + key_at, in_stride};

  Index Visible(Index row) const { return a.causal ? a.keys - queries + first + row + 1 : a.keys; }

  void FillMasked(Index row, float value, float* line) const {
    if (!a.optional_mask) return;
    const auto* __restrict attend = reinterpret_cast<const uint8_t*>(a.optional_mask) +
                                    sample * a.mask_batch_stride + (first + row) * a.mask_query_stride;
    for (Index j = 0, n = Visible(row); j < n; ++j) line[j] = attend[j] ? line[j] : value;
  }

  void ComputeWeights(float* weights) const {
    Multiply(rows, keys, a.width, a.scale, q, k.T(), 0, weights, stride);
    for (Index row = 0; row < rows; ++row) {
      float* line = weights + row * stride;
      FillMasked(row, kMaskedScore, line);
      SoftmaxRow(Visible(row), line, line);
      std::fill(line + Visible(row), line + keys, 0.f);
    }
  }

  void Draw(Index row, float* factors) const {
    const Dims &whole = a.shard.whole, &begin = a.shard.begin;
    const Index line = ((begin[0] + sample) * whole[2] + begin[2] + head) * queries + first + row;
    DrawFactors(*a.optional_dropout, whole[0] * whole[2] * queries, line, 0, keys, factors);
  }
};

void ScaleBy(Index n, const float* factors, float* line) {
  Along(0, n, [=](auto i) { i.Store(line, i.Load(line) * i.Load(factors)); });
}

void Forward(const Tile& t, float* out) {
  float *weights = Scratch((t.rows + 1) * t.stride), *factors = weights + t.rows * t.stride;
  t.ComputeWeights(weights);
  for (Index row = 0; t.a.optional_dropout && row < t.rows; ++row) {
    t.Draw(row, factors);
    ScaleBy(t.keys, factors, weights + row * t.stride);
  }
  Multiply(t.rows, t.a.width, t.keys, 1, {weights, t.stride}, t.v, 0, out + t.out_at, t.out_stride);
}

// Writes the tile's rows of dq. Adds to dk and dv if `beta` is 1, and overwrites them if it is 0.
void Backward(const Tile& t, const float* dout, float beta, float* dq, float* dk, float* dv) {
  const Index area = t.rows * t.stride, width = t.a.width;
  float *weights = Scratch(2 * area + t.stride), *dscores = weights + area, *factors = dscores + area;
  const Matrix dy{dout + t.out_at, t.out_stride};
  t.ComputeWeights(weights);
  Multiply(t.rows, t.keys, width, 1, dy, t.v.T(), 0, dscores, t.stride);
  for (Index row = 0; row < t.rows; ++row) {
    float *p = weights + row * t.stride, *dp = dscores + row * t.stride;
    if (t.a.optional_dropout) {
      t.Draw(row, factors);
      ScaleBy(t.keys, factors, dp);
    }
    const float mean = SumAlong(t.keys, [=](auto i) { return i.Load(p) * i.Load(dp); });
    Along(0, t.keys, [=](auto i) { i.Store(dp, i.Load(p) * (i.Load(dp) - mean)); });
    t.FillMasked(row, 0, dp);
    if (t.a.optional_dropout) ScaleBy(t.keys, factors, p);
  }
  const Matrix p{weights, t.stride}, ds{dscores, t.stride};
  Multiply(t.keys, width, t.rows, 1, p.T(), dy, beta, dv + t.key_at, t.in_stride);
  Multiply(t.keys, width, t.rows, t.a.scale, ds.T(), t.q, beta, dk + t.key_at, t.in_stride);
  Multiply(t.rows, width, t.keys, t.a.scale, ds, t.k, 0, dq + t.query_at, t.in_stride);
}

}  // namespace

void Attend(const Attention& a, float* out) {
  const Index heads = a.shard.size[2], rows = TileRows(a), tiles = (a.shard.size[1] + rows - 1) / rows;
  ForRows(a.shard.size[0] * heads * tiles, std::min(rows, a.shard.size[1]) * a.keys * a.width,
          [&](Index task) {
            Forward(Tile{a, task / tiles / heads, task / tiles % heads, task % tiles * rows}, out);
          });
}

void AttendGrad(const Attention& a, const float* dout, float* dq, float* dk, float* dv) {
  const Index batch = a.shard.size[0], queries = a.shard.size[1], heads = a.shard.size[2], rows = TileRows(a);
  if (queries == 0) {
    for (float* gradient : {dk, dv}) std::fill_n(gradient, batch * a.keys * heads * a.width, 0.f);
    return;
  }
  ForRows(batch * heads, queries * a.keys * a.width, [&](Index task) {
    const Index last = (queries - 1) / rows * rows;  // the last tile sees every key, so it starts dk and dv
    for (Index first = last; first >= 0; first -= rows) {
      Backward(Tile{a, task / heads, task % heads, first}, dout, first == last ? 0 : 1, dq, dk, dv);
    }
  });
}

}  // namespace libai
