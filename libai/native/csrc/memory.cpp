#include <sys/mman.h>

#include <cstdlib>

#include "threads.h"

namespace libai {

// Huge pages take a fraction of the time to fault in, and a product walks through fewer of them.
void* Allocate(size_t alignment, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const bool large = bytes >= kHugePage;
  void* block = nullptr;
  if (posix_memalign(&block, std::max(alignment, large ? kHugePage : sizeof(void*)), bytes)) return nullptr;
  if (large) madvise(block, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return block;
}

float* Scratch(Index floats) {
  constexpr Index kAlignment = 64, kSpare = kAlignment / sizeof(float);
  thread_local std::vector<float> buffer;
  if (Index(buffer.size()) < floats + kSpare) buffer.resize(floats + kSpare);
  return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % kAlignment / sizeof(float);
}

template<typename T>
void CopyRows(Index rows, Index n, const T* x, Index x_stride, T* y, Index y_stride) {
  if (rows == 1) {
    return ForBlocks(n, kBlockElements, [=](Index begin, Index end) { std::copy(x + begin, x + end, y + begin); });
  }
  ForRows(rows, n, [=](Index row) { std::copy_n(x + row * x_stride, n, y + row * y_stride); });
}
LIBAI_FOR_BOTH_TYPES(CopyRows);

void Clear(Index n, float* y) {
  ForBlocks(n, kBlockElements, [=](Index begin, Index end) { std::fill(y + begin, y + end, 0.f); });
}

// OneFlow makes every copy and fill with these, and in eager mode a reshape is a copy. Most are only a few bytes.
constexpr size_t kBlockBytes = kBlockElements * sizeof(float), kLeastSharedBytes = 4 * kBlockBytes;

void* CopyBytes(void* to, const void* from, size_t bytes) {
  // `x[1:].copy_(x[:-1])` arrives here too, and one block would overwrite what another has yet to read.
  const size_t apart = std::abs(reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from));
  if (bytes < kLeastSharedBytes || thread_count == 1 || apart < bytes) return std::memmove(to, from, bytes);
  ForBlocks(bytes, kBlockBytes, [=](Index begin, Index end) {
    std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin, end - begin);
  });
  return to;
}

void* FillBytes(void* to, int byte, size_t bytes) {
  if (bytes < kLeastSharedBytes || thread_count == 1) return std::memset(to, byte, bytes);
  ForBlocks(bytes, kBlockBytes, [=](Index begin, Index end) { std::memset(static_cast<char*>(to) + begin, byte, end - begin); });
  return to;
}

void Permute(const Dims& dims, const std::vector<int32_t>& order, const float* x, float* y) {
  Dims strides(dims.size());
  Index count = 1;
  for (int axis = dims.size() - 1; axis >= 0; count *= dims[axis--]) strides[axis] = count;
  if (count == 0) return;
  const int last = int(order.size()) - 1;
  const Index n = last < 0 ? 1 : dims[order[last]], step = last < 0 ? 1 : strides[order[last]];
  ForRows(count / n, n, [&](Index row) {
    const float* in = x;
    for (Index axis = last - 1, rest = row; axis >= 0; rest /= dims[order[axis--]]) {
      in += rest % dims[order[axis]] * strides[order[axis]];
    }
    for (Index j = 0; j < n; ++j) y[row * n + j] = in[j * step];
  });
}

}  // namespace libai
