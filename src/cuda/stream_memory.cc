#include "cuda/stream_memory.h"

#include <atomic>
#include <chrono>
#include <list>
#include <map>
#include <mutex>
#include <tuple>

#include "cuda/device.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace ci8::cuda {
namespace {

using Clock = std::chrono::steady_clock;
using Flag = std::shared_ptr<std::atomic<bool>>;

// Streams and sizes that are no longer in use give their blocks up after this long.
constexpr auto kLongestIdle = std::chrono::seconds(2);

// Nearby sizes share blocks, for at most an eighth more memory.
int64_t SizeClass(int64_t bytes) {
  int64_t step = 512;
  while (16 * step < bytes) step *= 2;
  return RoundUp(std::max<int64_t>(bytes, 1), step);
}

// True until the graph, and every executable made from it, is destroyed.
Flag WhileAlive(CUgraph graph) {
  const auto alive = std::make_shared<std::atomic<bool>>(true);
  auto held = std::make_unique<Flag>(alive);
  const auto end = [](void* flag) { **std::unique_ptr<Flag>(static_cast<Flag*>(flag)) = false; };
  CUuserObject object;
  CI8_CUDA(cuUserObjectCreate, &object, held.get(), end, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  held.release();
  CI8_CUDA(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  return alive;
}

}  // namespace

struct StreamMemory::Shelves {
  // The device, the capture or 0, the stream, and the size.
  using Key = std::tuple<int, cuuint64_t, unsigned long long, int64_t>;

  struct Stock {
    Buffer buffer;
    Flag in_graph;  // null outside capture
    Clock::time_point dropped;
  };
  static constexpr Key kNeverReused{-1, 0, 0, 0};

  // Guards `idle`. No CUDA call is made under it, so dropping a block never waits.
  std::mutex mutex;
  std::multimap<Key, Stock> idle;

  Stock TakeIdle(const Key& key) {
    std::lock_guard lock(mutex);
    // The newest, so that spare blocks grow old.
    auto found = idle.upper_bound(key);
    if (found == idle.begin() || (--found)->first != key) return {};
    return std::move(idle.extract(found).mapped());
  }

  bool FreeDroppedBefore(Clock::time_point time) {
    std::list<Stock> freed;
    std::lock_guard lock(mutex);
    for (auto next = idle.begin(); next != idle.end();) {
      const auto entry = next++;
      const auto& [key, stock] = *entry;
      const bool spare =
          stock.in_graph ? !*stock.in_graph : key == kNeverReused || stock.dropped <= time;
      if (spare) freed.push_back(std::move(idle.extract(entry).mapped()));
    }
    return !freed.empty();
  }
};

StreamMemory::StreamMemory() : shelves_(std::make_shared<Shelves>()) {}

bool StreamMemory::FreeIdle() { return shelves_->FreeDroppedBefore(Clock::now()); }

std::shared_ptr<StreamMemory::Block> StreamMemory::Take(int64_t bytes, int device,
                                                        CUstream stream) {
  const Device::Scope scope(Device::Get(device));
  CUstreamCaptureStatus status;
  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  CI8_CUDA(cuStreamGetCaptureInfo, stream, &status, &capture, &graph, nullptr, nullptr, nullptr);
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
    Check(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "a call under capture");
  const bool capturing = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
  // A destroyed stream's handle can come back while its work still runs. Its id cannot.
  auto stream_id = reinterpret_cast<unsigned long long>(stream);
  if (!capturing) CI8_CUDA(cuStreamGetId, stream, &stream_id);
  const int64_t size = SizeClass(bytes);
  const Shelves::Key key{device, capturing ? capture + 1 : 0, stream_id, size};

  Shelves::Stock stock = shelves_->TakeIdle(key);
  if (!stock.buffer.get()) {
    if (!capturing) shelves_->FreeDroppedBefore(Clock::now() - kLongestIdle);
    try {
      stock.buffer = Allocate(size);
    } catch (const OutOfMemory&) {
      if (capturing || !FreeIdle()) throw;
      stock.buffer = Allocate(size);
    }
    if (capturing) stock.in_graph = WhileAlive(graph);
  }

  struct Loan : Block {
    std::shared_ptr<Shelves> shelves;
    Shelves::Key key;
    Shelves::Stock stock;

    ~Loan() {
      stock.dropped = Clock::now();
      std::lock_guard lock(shelves->mutex);
      shelves->idle.emplace(reusable ? key : Shelves::kNeverReused, std::move(stock));
    }
  };
  const auto loan = std::make_shared<Loan>();
  loan->address = stock.buffer.get();
  loan->shelves = shelves_;
  loan->key = key;
  loan->stock = std::move(stock);
  return loan;
}

}  // namespace ci8::cuda
