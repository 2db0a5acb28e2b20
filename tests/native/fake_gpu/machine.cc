#include "machine.h"

#include <algorithm>
#include <atomic>

// ThreadSanitizer's, if it is there.
extern "C" {
__attribute__((weak)) void AnnotateIgnoreSyncBegin(const char*, int);
__attribute__((weak)) void AnnotateIgnoreSyncEnd(const char*, int);
__attribute__((weak)) void AnnotateIgnoreWritesBegin(const char*, int);
__attribute__((weak)) void AnnotateIgnoreWritesEnd(const char*, int);
}

namespace fake {
namespace {

// The machine's one lock would order the runtime's threads, and so hide their races.
struct Unwatched {
  Unwatched() {
    if (AnnotateIgnoreSyncBegin) AnnotateIgnoreSyncBegin("", 0), AnnotateIgnoreWritesBegin("", 0);
  }
  ~Unwatched() {
    if (AnnotateIgnoreSyncEnd) AnnotateIgnoreSyncEnd("", 0), AnnotateIgnoreWritesEnd("", 0);
  }
};

std::atomic<void (*)(Call*)> hook{nullptr};

const char* Answer(std::string (Machine::*ask)()) {
  thread_local std::string answer;
  Machine::Get().Serve("", [&](Machine& machine) { answer = (machine.*ask)(); });
  return answer.c_str();
}

}  // namespace

Call Announce(const char* entry, const std::string& subject) {
  Call call{entry, subject.c_str()};
  if (const auto function = hook.load()) function(&call);
  return call;
}

Thread& ThisThread() {
  thread_local Thread thread;
  return thread;
}

Machine& Machine::Get() {
  static auto* machine = new Machine;
  return *machine;
}

Machine::Machine() {
  for (int device = 0; device < kDevices; ++device) default_streams_[device].id = device;
}

CUresult Machine::Serve(const char* entry, const std::function<void(Machine&)>& body) {
  const Unwatched unwatched;
  std::lock_guard lock(mutex_);
  entry_ = entry;
  try {
    body(*this);
  } catch (const Misuse& misuse) {
    Breach(misuse.what);
    return misuse.result;
  }
  return CUDA_SUCCESS;
}

void Machine::Breach(const std::string& what) { breaches_ += entry_ + (": " + what) + "\n"; }

int Machine::CurrentDevice() const {
  if (ThisThread().devices.empty()) throw Misuse{CUDA_ERROR_INVALID_CONTEXT, "no context"};
  return ThisThread().devices.back();
}

void* Machine::Add(std::unique_ptr<Object> object, const char* kind, size_t size) {
  const uintptr_t handle = object->id = next_handle_;
  object->kind = kind;
  object->device = CurrentDevice();
  next_handle_ += (size / 256 + 2) * 256;
  objects_[handle] = std::move(object);
  return reinterpret_cast<void*>(handle);
}

Object& Machine::FindAny(const void* handle) {
  const auto found = objects_.find(reinterpret_cast<uintptr_t>(handle));
  if (found == objects_.end()) throw Misuse{CUDA_ERROR_INVALID_HANDLE, "a dead handle"};
  if (found->second->device != CurrentDevice()) {
    throw Misuse{CUDA_ERROR_INVALID_HANDLE, std::string("another device's ") + found->second->kind};
  }
  return *found->second;
}

Stream& Machine::FindStream(CUstream handle) {
  return handle ? Find<Stream>(handle) : default_streams_[CurrentDevice()];
}

Allocation& Machine::FindBytes(CUdeviceptr address, size_t size) {
  if (auto after = objects_.upper_bound(address); after != objects_.begin()) {
    const auto& [start, object] = *--after;
    const auto* allocation = dynamic_cast<Allocation*>(object.get());
    if (allocation && address + size <= start + allocation->size) {
      return Find<Allocation>(reinterpret_cast<void*>(start));
    }
  }
  throw Misuse{CUDA_ERROR_ILLEGAL_ADDRESS, "an address outside all live memory"};
}

std::string Machine::SourceOf(CUfunction handle) {
  const Unwatched unwatched;
  std::lock_guard lock(mutex_);
  try {
    return Find<Module>(Find<Function>(handle).module).source;
  } catch (const Misuse&) {
    return "";
  }
}

void Machine::Merge(Clock& into, const Clock& other) {
  for (const auto& [stream, count] : other) into[stream] = std::max(into[stream], count);
}

bool Machine::Precede(const Clock& accesses, const Clock& now) const {
  return std::all_of(accesses.begin(), accesses.end(), [&](const auto& access) {
    auto covers = [&](const Clock& clock) {
      const auto known = clock.find(access.first);
      return known != clock.end() && known->second >= access.second;
    };
    return covers(now) || covers(done_);
  });
}

void Machine::Enqueue(Stream& stream, Work work) {
  std::vector<Object*> read;
  if (work.code) read.push_back(&FindAny(work.code));
  for (CUdeviceptr address : work.reads) {
    if (address) read.push_back(&FindBytes(address));
  }
  Object* written = work.written ? &FindBytes(work.written) : nullptr;
  if (stream.captured) {
    stream.captured->nodes.push_back(std::move(work));
    ThisThread().newest_node = reinterpret_cast<CUgraphNode>(stream.captured->nodes.size());
    return;
  }
  const int64_t now = ++stream.clock[stream.id];
  stream.microseconds += work.microseconds;
  for (Object* object : read) {
    if (!Precede(object->writes, stream.clock)) Breach("a read races with another stream's write");
    object->reads[stream.id] = now;
  }
  if (!written) return;
  if (!Precede(written->writes, stream.clock) || !Precede(written->reads, stream.clock)) {
    Breach("a write races with another stream's work");
  }
  written->writes[stream.id] = now;
  tags[work.written] = work.tag();
}

void Machine::RequireIdle(const Object& object) {
  if (!Precede(object.reads, {}) || !Precede(object.writes, {})) {
    Breach(std::string("work that uses this ") + object.kind + " may still run");
  }
}

void Machine::RequireSafeBesideCaptures() {
  if (ThisThread().capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& [handle, object] : objects_) {
    auto* stream = dynamic_cast<Stream*>(object.get());
    if (stream && stream->captured && stream->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      stream->capture_failed = true;
      throw Misuse{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "it ends a capture"};
    }
  }
}

std::string Machine::TakeBreaches() { return std::exchange(breaches_, ""); }

std::string Machine::LiveObjects() {
  std::string kinds;
  for (const auto& [handle, object] : objects_) {
    if (!dynamic_cast<Function*>(object.get())) kinds += object->kind + std::string("\n");
  }
  return kinds;
}

}  // namespace fake

// For tests. The texts have one item a line.
extern "C" {

void FakeSetHook(void (*hook)(fake::Call*)) { fake::hook = hook; }
const char* FakeTakeBreaches() { return fake::Answer(&fake::Machine::TakeBreaches); }
const char* FakeLiveObjects() { return fake::Answer(&fake::Machine::LiveObjects); }
}
