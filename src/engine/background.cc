#include "engine/background.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <set>
#include <utility>

namespace ci8 {
namespace {

using Clock = std::chrono::steady_clock;

// A model's next region, or its next size, often follows at once.
constexpr auto kAfterPause = std::chrono::milliseconds(50);

// No handler of errors takes it for one.
struct Cancelled {};

struct Shared {
  std::atomic<pid_t> process{0};  // a forked child has none of its parent's threads
  std::mutex mutex;               // guards all below, and each job's fields; taken last of all
  std::condition_variable changed;
  std::set<BackgroundJob*> jobs;  // those whose threads are not yet joined
  bool running[2] = {};           // by kind
  int pauses = 0;
  Clock::time_point resume_at;
  bool exiting = false;
};

Shared& State() {
  static auto* shared = new Shared;
  return *shared;
}

}  // namespace

BackgroundJob::BackgroundJob(std::function<void(BackgroundJob&)> work) : process_(getpid()) {
  Shared& all = State();
  StopAllAtExit();
  std::lock_guard lock(all.mutex);
  all.process = process_;
  if (all.exiting) {
    ended_ = true;
    return;
  }
  thread_ = std::thread([this, &all, work = std::move(work)]() mutable {
    std::exchange(work, nullptr)(*this);
    std::lock_guard lock(all.mutex);
    ended_ = true;
    all.changed.notify_all();
  });
  all.jobs.insert(this);
}

void BackgroundJob::Cancel() {
  if (getpid() != process_) return;
  std::lock_guard lock(State().mutex);
  cancelled_ = true;
  State().changed.notify_all();
}

void BackgroundJob::Stop() {
  if (getpid() != process_) {
    new std::thread(std::move(thread_));  // it can be neither joined nor destroyed here
    return;
  }
  Cancel();
  std::unique_lock lock(State().mutex);
  State().changed.wait(lock, [&] { return ended_; });
  if (State().jobs.erase(this)) thread_.join();
}

bool BackgroundJob::ended() const {
  std::lock_guard lock(State().mutex);
  return ended_;
}

bool BackgroundJob::RunAs(Kind kind, Settings settings,
                          const std::function<void(const Settings&)>& step) {
  Shared& all = State();
  settings.check_interrupt = [&] {
    std::lock_guard lock(all.mutex);
    if (cancelled_) throw Cancelled();
  };
  settings.give_way = [&] {
    std::unique_lock lock(all.mutex);
    for (;;) {
      if (cancelled_) throw Cancelled();
      if (all.pauses || (kind == kTuning && all.running[kDrafting])) {
        all.changed.wait(lock);
      } else if (const Clock::time_point time = all.resume_at; Clock::now() < time) {
        all.changed.wait_until(lock, time);
      } else {
        return;
      }
    }
  };

  std::unique_lock lock(all.mutex);
  all.changed.wait(lock, [&] { return cancelled_ || !all.running[kind]; });
  if (cancelled_) return false;
  all.running[kind] = true;
  lock.unlock();
  const std::shared_ptr<void> turn(nullptr, [&](void*) {
    std::lock_guard lock(all.mutex);
    all.running[kind] = false;
    all.changed.notify_all();
  });
  try {
    settings.give_way();
    step(settings);
  } catch (const Cancelled&) {
    return false;
  }
  return true;
}

BackgroundJob::Pause::Pause() {
  std::lock_guard lock(State().mutex);
  ++State().pauses;
}

BackgroundJob::Pause::~Pause() {
  std::lock_guard lock(State().mutex);
  --State().pauses;
  State().resume_at = Clock::now() + kAfterPause;
  State().changed.notify_all();
}

void BackgroundJob::StopAll() {
  Shared& all = State();
  if (all.process != getpid()) return;
  std::unique_lock lock(all.mutex);
  all.exiting = true;
  for (BackgroundJob* job : all.jobs) job->cancelled_ = true;
  all.changed.notify_all();
  all.changed.wait(lock, [&] {
    return std::all_of(all.jobs.begin(), all.jobs.end(), [](auto* job) { return job->ended_; });
  });
  for (BackgroundJob* job : std::exchange(all.jobs, {})) job->thread_.join();
}

// NVRTC and cuDNN register handlers of their own as they go, which run before ours and free what a
// job is using. The thread that exits destroys its own variables before any of them.
void BackgroundJob::StopAllAtExit() {
  static const int registered [[maybe_unused]] = std::atexit(StopAll);
  struct Guard {
    ~Guard() { StopAll(); }
  };
  if (syscall(SYS_gettid) == getpid()) {
    thread_local Guard guard;
  }
}

}  // namespace ci8
