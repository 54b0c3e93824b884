// An allocator for torch's CPU tensors that counts them, and refuses the one that would pass a cap.
#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

struct Counts {
  int64_t cap, allocated, peak, ever, highest, errors;
  void (*observer)(int64_t);
};

extern "C" {
Counts counts = {INT64_MAX};
}

namespace {
constexpr int64_t kUnit = 512;  // As on CUDA. The first unit of each block holds its size.
std::mutex lock;

void release(void* data) {
  if (data == nullptr) return;
  char* block = static_cast<char*>(data) - kUnit;
  std::lock_guard<std::mutex> held(lock);
  counts.allocated -= *reinterpret_cast<int64_t*>(block);
  std::free(block);
}

bool admit(int64_t size) {
  std::lock_guard<std::mutex> held(lock);
  if (counts.allocated + size > counts.cap) return false;
  counts.allocated += size;
  counts.ever += size;
  counts.peak = std::max(counts.peak, counts.allocated);
  counts.highest = std::max(counts.highest, counts.allocated);
  return true;
}

struct Capped final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    int64_t size = (bytes + kUnit - 1) / kUnit * kUnit;
    if (size == 0) return {nullptr, nullptr, release, c10::Device(c10::kCPU)};
    if (!admit(size)) {
      counts.errors += 1;
      if (counts.observer != nullptr) counts.observer(size);
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", size,
                       " bytes. Of the allocated memory ", counts.allocated, " bytes is allocated by PyTorch.");
    }
    char* block = static_cast<char*>(std::aligned_alloc(kUnit, size + kUnit));
    *reinterpret_cast<int64_t*>(block) = size;
    return {block + kUnit, block + kUnit, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} capped;
}  // namespace

extern "C" void install() { c10::SetCPUAllocator(&capped, 100); }
