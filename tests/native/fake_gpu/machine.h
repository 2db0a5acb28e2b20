// A machine with two fake GPUs, which stands behind the fake driver, NVRTC and cuDNN.
//
// It does no arithmetic. Each address holds one 64-bit tag, and a kernel copies its input's tag to
// its output, so a chain of layers that is wired right returns the tag that it was given. It also
// records each breach of CUDA's rules, including those that a GPU would let pass by luck.
#pragma once

#include <cuda.h>
#include <locale.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace fake {

constexpr int kDevices = 2;

// What the test's hook is told of a call, before it happens and with no lock held.
struct Call {
  const char* entry;
  const char* subject;  // a kernel's source, "cudnn engine 0", "16 bytes", or ""
  // The hook may change these.
  int error = 0;
  int wrong = 0;
  double microseconds = 10;
};
Call Announce(const char* entry, const std::string& subject = "");

// What NVRTC does to the thread that compiles, up to 12.6.0.
inline void LeaveInCLocale() { uselocale(newlocale(LC_ALL_MASK, "C", nullptr)); }

// Thrown for a breach that CUDA answers with an error.
struct Misuse {
  CUresult result;
  std::string what;
};

// A vector clock: for each stream, how much of its work is known to be done.
using Clock = std::map<uintptr_t, int64_t>;

struct Object {
  virtual ~Object() = default;
  uintptr_t id;
  const char* kind;
  int device;
  Clock reads, writes;  // the latest from each stream
};

struct Allocation : Object {
  size_t size;
};

struct Pinned : Object {
  std::vector<char> bytes;
};

struct Module : Object {
  std::vector<CUfunction> functions;
  std::string source;
};

struct Function : Object {
  const void* module;
  std::string name;
  int most_shared_bytes = 48 * 1024;
};

struct Event : Object {
  Clock clock;
  double microseconds = 0;
};

// One item of a stream or a graph.
struct Work {
  const void* code = nullptr;  // a module or a plan, which must outlive it
  std::vector<CUdeviceptr> reads;
  CUdeviceptr written = 0;
  std::function<uint64_t()> tag;  // for `written`
  double microseconds = 0;
};

struct UserObject : Object {
  std::shared_ptr<void> reference;
};

struct Graph : Object {
  std::vector<std::shared_ptr<void>> user_objects;
  std::vector<Work> nodes;
  // Of each node that was added by hand: those that it waits for, directly or not.
  std::vector<std::set<size_t>> ancestors;
};

struct Stream : Object {
  Clock clock;
  double microseconds = 0;
  Graph* captured = nullptr;
  CUstreamCaptureMode capture_mode;
  bool capture_failed = false;
};

// What CUDA keeps for each thread.
struct Thread {
  std::vector<int> devices;  // the stack of contexts
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  CUgraphNode newest_node;
};
Thread& ThisThread();

class Machine {
 public:
  static Machine& Get();

  // Runs one call of the API under the machine's lock.
  CUresult Serve(const char* entry, const std::function<void(Machine&)>& body);
  void Breach(const std::string& what);

  int CurrentDevice() const;

  template <class T>
  std::pair<void*, T*> Create(const char* kind, size_t size = 1) {
    auto object = std::make_unique<T>();
    T* made = object.get();
    return {Add(std::move(object), kind, size), made};
  }
  // The handle must be live, and belong to the current context.
  template <class T>
  T& Find(const void* handle) {
    if (T* found = dynamic_cast<T*>(&FindAny(handle))) return *found;
    throw Misuse{CUDA_ERROR_INVALID_HANDLE, "a handle of another kind"};
  }
  template <class T>
  void Destroy(const void* handle) {
    RequireIdle(Find<T>(handle));
    objects_.erase(reinterpret_cast<uintptr_t>(handle));
  }
  Stream& FindStream(CUstream handle);
  // The allocation that holds all of these bytes.
  Allocation& FindBytes(CUdeviceptr address, size_t size = 1);
  // Needs no context, and gives "" for a dead handle.
  std::string SourceOf(CUfunction function);

  // Records the work under capture, and else runs it.
  void Enqueue(Stream& stream, Work work);
  // Here, work ends only when the host waits for it.
  bool IsOver(const Clock& clock) const { return Precede(clock, {}); }
  void HostWaitsFor(const Clock& clock) { Merge(done_, clock); }
  static void Merge(Clock& into, const Clock& other);
  // Allocating, freeing and waiting end every capture in the global mode, unless the thread opts
  // out.
  void RequireSafeBesideCaptures();

  std::string TakeBreaches();
  std::string LiveObjects();

  std::map<CUdeviceptr, uint64_t> tags;
  std::map<const void*, void*> pinned;  // each one's handle, by its bytes' address

 private:
  Machine();
  void* Add(std::unique_ptr<Object> object, const char* kind, size_t size);
  Object& FindAny(const void* handle);
  // Whether they are all over by `now`, or the host has waited for them.
  bool Precede(const Clock& accesses, const Clock& now) const;
  void RequireIdle(const Object& object);

  std::mutex mutex_;
  const char* entry_ = "";
  // A handle or an address is never used twice, so a stale one is always noticed.
  uintptr_t next_handle_ = uintptr_t{1} << 40;
  std::map<uintptr_t, std::unique_ptr<Object>> objects_;
  Stream default_streams_[kDevices];
  Clock done_;  // what the host has waited for
  std::string breaches_;
};

}  // namespace fake
