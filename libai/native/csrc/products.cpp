// Matrix products, c = alpha a b + beta c.
//
// A block of b is copied ("packed") into panels that stay in the level-2 cache, and all rows of a pass over it, a
// tile of c at a time. Each element of c adds its terms in the same order wherever it lies, so the way in
// which a product is cut up for the caches and the threads never changes the result.
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "dots.h"
#include "threads.h"
#include "tiles.h"
#include "walk.h"

namespace libai {
namespace {

std::atomic<int64_t> operations{0};

// A block takes half of the level-2 cache, through which a and c pass too.
Index BlockFloats() {
  static const Index floats = std::min<Index>(std::max<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE), 1 << 19), 2 << 20) / 8;
  return floats;
}

Index RoundUp(Index n, Index unit) { return Pieces(n, unit) * unit; }
// The size of the fewest equal pieces of n that are at most `most`, which is a multiple of `unit`.
Index EvenSize(Index n, Index most, Index unit) { return RoundUp(Pieces(n, Pieces(n, most)), unit); }

// Panels of kPanel columns, each with its rows side by side. The last may be narrower, and is padded to whole vectors.
template<typename T>
void PackPlain(const T* b, Index stride, Index depth, Index columns, float* panels) {
  for (Index l = 0; l < depth; ++l) {
    const T* row = b + l * stride;
    Along(0, columns, [=](auto i) {
      const Index first = i.at / kPanel * kPanel, width = std::min<Index>(kPanel, RoundUp(columns - first, kLanes));
      __builtin_prefetch(row + 4 * stride + i.at);
      Whole{i.at - first}.Store(panels + first * depth + l * width, i.Load(row));
    });
  }
}

template<typename T>
void PackTransposed(const T* b, Index stride, Index depth, Index columns, float* panels) {
  for (Index column = 0; column < columns; column += kLanes) {
    const Index first = column / kPanel * kPanel, width = std::min<Index>(kPanel, RoundUp(columns - first, kLanes));
    const Index count = std::min<Index>(kLanes, columns - column);
    const T* rows = b + column * stride;
    float* out = panels + first * depth + column - first;
    Along(0, depth, [=](auto i) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) {
        __builtin_prefetch(rows + (kLanes + j) * stride + i.at, 0, 2);
        square[j] = j < count ? i.Load(rows + j * stride) : Floats{};
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int l = 0; l < kLanes; ++l) {
        if (i.at + l < depth) Whole{(i.at + l) * width}.Store(out, square[l]);
      }
    });
  }
}

// Rows of a, packed unless tiles can read them in place. Tile number i starts at data + i * tile.
struct Strip {
  const float* data;
  Index tile, row, step;
};

Strip PlainStripOf(const float* a, Index stride, Index, Index, float*) { return {a, kTileRows * stride, stride, 1}; }

Strip PlainStripOf(const Bfloat16* a, Index stride, Index rows, Index depth, float* room) {
  for (Index r = 0; r < rows; ++r) Along(0, depth, [=](auto i) { i.Store(room + r * depth, i.Load(a + r * stride)); });
  return {room, kTileRows * depth, depth, 1};
}

void CopyTerm(const float* in, float* out) { std::memcpy(out, in, kTileRows * sizeof(float)); }
void CopyTerm(const Bfloat16* in, float* out) { std::copy_n(in, kTileRows, out); }

// Read in place, each term would be on a line of its own, and those lines would compete for a few sets of the cache.
template<typename T>
Strip TransposedStripOf(const T* a, Index stride, Index rows, Index depth, float* __restrict room) {
  const Index tile = depth * kTileRows + kLine, whole = rows / kTileRows;
  for (Index l = 0; l < depth; ++l) {
    const T* in = a + l * stride;
    float* out = room + l * kTileRows;
    for (Index i = 0; i < whole; ++i) CopyTerm(in + i * kTileRows, out + i * tile);
    for (Index r = 0; r < rows % kTileRows; ++r) out[whole * tile + r] = in[whole * kTileRows + r];
  }
  return {room, tile, 1, kTileRows};
}

// The calling thread's own, apart from `Scratch`, which may hold the operands.
float* RoomForPacking() {
  thread_local const std::unique_ptr<void, void (*)(void*)> room(Allocate(64, 2 << 20), std::free);
  if (!room) throw std::bad_alloc();
  return static_cast<float*>(room.get());
}

// Calls `body` with the address of an element of x, as a pointer to its type.
template<typename Body>
auto WithElement(const Matrix& x, Index row, Index column, Body body) {
  const Index at = x.layout == kPlain ? row * x.stride + column : column * x.stride + row;
  return x.narrow ? body(static_cast<const Bfloat16*>(x.data) + at) : body(static_cast<const float*>(x.data) + at);
}

// The terms in a block. More mean fewer passes over c; fewer leave room for more columns, and so fewer passes over a.
Index DepthOf(const Product& p) { return EvenSize(p.k, kLanes == 16 && p.a.layout == kPlain ? 384 : 256, kLine); }
Index MostColumns(const Product& p) { return BlockFloats() / DepthOf(p) / kPanel * kPanel; }

void Pack(const Matrix& b, Range terms, Range columns, float* panels) {
  WithElement(b, terms.begin, columns.begin, [&](auto* first) {
    if (b.layout == kPlain) return PackPlain(first, b.stride, terms.size(), columns.size(), panels);
    PackTransposed(first, b.stride, terms.size(), columns.size(), panels);
  });
}

Strip StripOf(const Matrix& a, Range rows, Range terms, float* room) {
  // Lines that are few, near, and an odd number of cache lines apart do not compete. Attention's weights are such.
  const bool spread = a.stride % (2 * kLine) == kLine && a.stride * terms.size() <= BlockFloats();
  if (a.layout == kTransposed && !a.narrow && spread) {
    return {static_cast<const float*>(a.data) + terms.begin * a.stride + rows.begin, kTileRows, 1, a.stride};
  }
  return WithElement(a, rows.begin, terms.begin, [&](auto* first) {
    if (a.layout == kPlain) return PlainStripOf(first, a.stride, rows.size(), terms.size(), room);
    return TransposedStripOf(first, a.stride, rows.size(), terms.size(), room);
  });
}

Prefetcher PrefetcherOf(const Matrix& x, Range rows, Range columns) {
  if (rows.size() <= 0 || columns.size() <= 0) return {};
  return WithElement(x, rows.begin, columns.begin, [&](auto* first) {
    const Index size = sizeof *first, lines = (x.layout == kPlain ? rows : columns).size();
    const Index length = (x.layout == kPlain ? columns : rows).size();
    return Prefetcher{reinterpret_cast<const char*>(first), lines, length * size, x.stride * size};
  });
}

// With this few rows of a, as in generation, packing b would take longer than the product.
constexpr Index kFewRows = 16;

bool IsByDots(const Product& p) {
  return p.k == 0 || (p.m <= kFewRows && p.a.layout == kPlain && p.b.layout == kTransposed && !p.a.narrow && !p.b.narrow);
}

// What one thread has to do of a product. Other threads may shorten it while it is under way.
struct Part {
  Part(const Product& p, Range rows, Range columns)
      : product(&p),
        walk(IsByDots(p) ? Walk(rows, columns, {0, p.k}, columns.size(), p.k)
                         : Walk(rows, columns, {0, p.k}, EvenSize(columns.size(), MostColumns(p), kPanel), DepthOf(p))) {}

  bool Advance(Walk& step) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (!walk.NextStrip()) return false;
    step = walk;
    return true;
  }
  bool TakeFrom(Part& other) {
    std::lock(mutex, other.mutex);
    const std::lock_guard<std::mutex> own(mutex, std::adopt_lock), theirs(other.mutex, std::adopt_lock);
    if (IsByDots(*other.product) || !other.walk.GiveTo(walk)) return false;
    product = other.product;
    return true;
  }

  const Product* product;
  Walk walk;
  std::mutex mutex;
};

void MultiplyByTiles(Part& part) {
  const Product& p = *part.product;
  float *panels = RoomForPacking(), *room = panels + BlockFloats();
  Index packed_term = -1, packed_column = -1;
  Prefetcher next_block{};
  for (Walk step({}, {}, {}, 0, 0); part.Advance(step);) {
    const Range rows = step.strip, terms = step.terms, columns = step.columns;
    if (terms.begin != packed_term || columns.begin != packed_column) {
      Pack(p.b, terms, columns, panels);
      packed_term = terms.begin, packed_column = columns.begin;
      Walk next = step;
      next_block = next.NextBlock() ? PrefetcherOf(p.b, next.terms, next.columns) : Prefetcher{};
    }
    const Strip strip = StripOf(p.a, rows, terms, room);
    Walk next = step;
    Prefetcher next_strip = next.NextStrip() ? PrefetcherOf(p.a, next.strip, next.terms) : Prefetcher{};
    // Any earlier, the next block would only crowd this one out of the cache.
    const bool near_end = step.RowsLeftInBlock() <= kStripRows;
    for (Index r = 0; r < rows.size(); r += kTileRows) {
      for (Index j = 0; j < columns.size(); j += kPanel) {
        const Index count = std::min<Index>(kPanel, columns.size() - j);
        MultiplyTile({std::min<Index>(kTileRows, rows.size() - r), count, terms.size(),
                      strip.data + r / kTileRows * strip.tile, strip.row, strip.step,
                      panels + j * terms.size(), p.alpha, terms.begin ? 1 : p.beta,
                      p.c + (rows.begin + r) * p.stride + columns.begin + j, p.stride,
                      near_end && !next_strip.lines ? &next_block : &next_strip});
      }
    }
  }
}

void MultiplyPart(Part& part) {
  const Product& p = *part.product;
  IsByDots(p) ? MultiplyByDots(p, part.walk.columns.begin, part.walk.columns.end) : MultiplyByTiles(part);
}

// Fetching or packing an element of an operand takes about as long as this many multiplications.
constexpr double kFetch = 16;

double WorkOf(const Product& p) { return (p.m + kFetch) * p.n * p.k; }

// The size of each thread's part of c, for the cut into which the slowest thread has the least to do.
std::pair<Index, Index> PartOfEachThread(const Product& p, Index threads) {
  // Dots cannot be taken over once they have begun, so each thread's share comes in pieces of a megabyte or so.
  if (IsByDots(p)) return {p.m, RoundUp(Pieces(p.n, threads * std::max<Index>(1, p.n * p.k / threads >> 18)), kLine)};
  std::pair<Index, Index> best;
  double least = INFINITY;
  for (Index down = 1; down <= threads; ++down) {
    const Index rows = RoundUp(Pieces(p.m, down), kTileRows), columns = RoundUp(Pieces(p.n, threads / down), kPanel);
    const double work = double(rows) * columns + kFetch * (columns + rows * Pieces(columns, MostColumns(p)));
    if (work < least) least = work, best = {rows, columns};
  }
  return best;
}

}  // namespace

int64_t OperationsSoFar() { return operations; }
void CountOperations(int64_t count) { operations += count; }
const char* VectorInstructions() { return kLanes == 16 ? "AVX-512" : kLanes == 8 ? "AVX2" : "SSE"; }

void Multiply(const Product& p) {
  if (p.m == 0 || p.n == 0) return;
  operations += 2 * p.m * p.n * p.k;
  Part whole(p, {0, p.m}, {0, p.n});
  MultiplyPart(whole);
}

void MultiplyAllOnThreads(const std::vector<Product>& products) {
  constexpr double kLeastWork = 1 << 19;  // that repays handing it to another thread
  double all_work = 1;
  for (const Product& p : products) all_work += WorkOf(p);
  const Index threads = std::max(1., std::min<double>(thread_count, all_work / kLeastWork));
  std::deque<Part> parts;
  for (const Product& p : products) {
    operations += 2 * p.m * p.n * p.k;
    if (p.m == 0 || p.n == 0 || MultiplyInBfloat16(p)) continue;
    const auto size = PartOfEachThread(p, std::max(1., std::round(threads * WorkOf(p) / all_work)));
    for (Index row = 0; row < p.m; row += size.first) {
      for (Index column = 0; column < p.n; column += size.second) {
        parts.emplace_back(p, Range{0, p.m}.From(row, size.first), Range{0, p.n}.From(column, size.second));
      }
    }
  }
  const Index count = parts.size(), starters = std::min(threads, count);
  std::atomic<Index> next{starters};
  ForBlocks(starters, 1, [&](Index first, Index) {
    Part& own = parts[first];
    for (Index at = first; at < count; at = next++) MultiplyPart(parts[at]);
    for (Index offset = 1; offset < count; ++offset) {
      while (own.TakeFrom(parts[(first + offset) % count])) MultiplyPart(own);
    }
  });
}

void MultiplyOnThreads(const Product& p) { MultiplyAllOnThreads({p}); }

}  // namespace libai
