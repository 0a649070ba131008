// Attention in tiles of queries. The backward pass computes each tile's weights again, so nothing of size
// queries x keys is ever stored.
#include "simd.h"
#include "threads.h"

namespace libai {
namespace {

constexpr float kMaskedScore = -10000;

// Short tiles skip more of a short causal sequence; tall ones read long keys fewer times.
Index TileRows(const Attention& a) { return !a.causal ? 128 : a.keys <= 256 ? 32 : 64; }

// Queries [first, first + rows) of one head of one sample.
struct Tile {
  const Attention& a;
  const Index sample, head, first;
  const Index queries = a.shard.size[1], heads = a.shard.size[2];
  const Index rows = std::min(TileRows(a), queries - first);
  const Index keys = KeysInUse();  // the later ones are hidden from the whole tile
  const Index stride = (keys + kLanes - 1) / kLanes * kLanes;  // of the tile's own matrices
  const Index query_stride = heads * a.pitch, key_stride = a.groups * a.pitch, out_stride = heads * a.width;
  const Index query_at = ((sample * queries + first) * heads + head) * a.pitch;
  const Index key_at = (sample * a.keys * a.groups + head / (heads / a.groups)) * a.pitch;
  const Index out_at = ((sample * queries + first) * heads + head) * a.width;
  const Matrix q{a.q + query_at, query_stride}, k{a.k + key_at, key_stride}, v{a.v + key_at, key_stride};

  Index NotAhead(Index row) const { return a.causal ? a.keys - queries + first + row + 1 : a.keys; }
  Index Visible(Index row) const { return std::min(keys, NotAhead(row)); }
  Index BiasAt(Index row) const { return (head * queries + first + row) * a.keys; }

  const uint8_t* Mask(Index row) const {
    return reinterpret_cast<const uint8_t*>(a.optional_mask) + sample * a.mask_batch_stride +
           (first + row) * a.mask_query_stride;
  }

  // Masked keys get no weight, unless a query has no others.
  Index KeysInUse() const {
    if (!a.optional_mask) return NotAhead(rows - 1);
    Index most = 0;
    for (Index row = 0; row < rows; ++row) {
      Index end = NotAhead(row);
      while (end > 0 && !Mask(row)[end - 1]) --end;
      most = std::max(most, end ? end : NotAhead(row));
      if (!a.causal && !a.mask_query_stride) break;  // every row is the same
    }
    return most;
  }

  void FillMasked(Index row, float value, float* line) const {
    if (!a.optional_mask) return;
    const uint8_t* __restrict attend = Mask(row);
    for (Index j = 0, n = Visible(row); j < n; ++j) line[j] = attend[j] ? line[j] : value;
  }

  void ComputeWeights(float* weights) const {
    Multiply({rows, keys, a.width, a.scale, q, k.T(), 0, weights, stride});
    for (Index row = 0; row < rows; ++row) {
      float* line = weights + row * stride;
      if (a.optional_bias) AddTo(Visible(row), a.optional_bias + BiasAt(row), line);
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
  Multiply({t.rows, t.a.width, t.keys, 1, {weights, t.stride}, t.v, 0, out + t.out_at, t.out_stride});
}

// Writes the tile's rows of dq, and adds to the other gradients.
void Backward(const Tile& t, const float* dout, AttentionGradients g) {
  const Index area = t.rows * t.stride, width = t.a.width;
  float *weights = Scratch(2 * area + t.stride), *dscores = weights + area, *factors = dscores + area;
  const Matrix dy{dout + t.out_at, t.out_stride};
  t.ComputeWeights(weights);
  Multiply({t.rows, t.keys, width, 1, dy, t.v.T(), 0, dscores, t.stride});
  for (Index row = 0; row < t.rows; ++row) {
    float *p = weights + row * t.stride, *dp = dscores + row * t.stride;
    if (t.a.optional_dropout) {
      t.Draw(row, factors);
      ScaleBy(t.keys, factors, dp);
    }
    const float mean = SumAlong(t.keys, [=](auto i) { return i.Load(p) * i.Load(dp); });
    Along(0, t.keys, [=](auto i) { i.Store(dp, i.Load(p) * (i.Load(dp) - mean)); });
    t.FillMasked(row, 0, dp);
    if (g.optional_dbias) AddTo(t.keys, dp, g.optional_dbias + t.BiasAt(row));
    if (t.a.optional_dropout) ScaleBy(t.keys, factors, p);
  }
  const Matrix p{weights, t.stride}, ds{dscores, t.stride};
  Multiply({t.keys, width, t.rows, 1, p.T(), dy, 1, g.dv + t.key_at, t.key_stride});
  Multiply({t.keys, width, t.rows, t.a.scale, ds.T(), t.q, 1, g.dk + t.key_at, t.key_stride});
  Multiply({t.rows, width, t.keys, t.a.scale, ds, t.k, 0, g.dq + t.query_at, t.query_stride});
}

// The query heads that share one head of keys and values, in one sample.
void BackwardOfGroup(const Attention& a, Index sample, Index group, const float* dout, AttentionGradients g) {
  for (Index key = 0; key < a.keys; ++key) {
    const Index at = ((sample * a.keys + key) * a.groups + group) * a.pitch;
    for (float* gradient : {g.dk, g.dv}) std::fill_n(gradient + at, a.width, 0.f);
  }
  const Index members = a.shard.size[2] / a.groups;
  for (Index head = group * members; head < (group + 1) * members; ++head) {
    for (Index first = 0; first < a.shard.size[1]; first += TileRows(a)) {
      Backward(Tile{a, sample, head, first}, dout, g);
    }
  }
}

}  // namespace

void Attend(const Attention& a, float* out) {
  const Index heads = a.shard.size[2], rows = TileRows(a), tiles = (a.shard.size[1] + rows - 1) / rows;
  ForRows(a.shard.size[0] * heads * tiles, std::min(rows, a.shard.size[1]) * a.keys * a.width,
          [&](Index task) {
            Forward(Tile{a, task / tiles / heads, task / tiles % heads, task % tiles * rows}, out);
          });
}

void AttendGrad(const Attention& a, const float* dout, AttentionGradients g) {
  const Index batch = a.shard.size[0], queries = a.shard.size[1], work = queries * a.keys * a.width;
  if (!g.optional_dbias) {
    return ForRows(batch * a.groups, work,
                   [&](Index task) { BackwardOfGroup(a, task / a.groups, task % a.groups, dout, g); });
  }
  Clear(a.shard.size[2] * queries * a.keys, g.optional_dbias);
  ForRows(a.groups, batch * work, [&](Index group) {  // the samples add to the same bias, so they take turns
    for (Index sample = 0; sample < batch; ++sample) BackwardOfGroup(a, sample, group, dout, g);
  });
}

}  // namespace libai
