// Work on threads of its own, which gives way to callers and ends with the process.
#pragma once

#include <sys/types.h>

#include <functional>
#include <thread>

#include "support/settings.h"

namespace ci8 {

class BackgroundJob {
 public:
  // One job of each kind runs at a time, and tuning gives way to drafting.
  enum Kind { kDrafting, kTuning };

  // `work` must end once RunAs has returned false, and must not throw.
  explicit BackgroundJob(std::function<void(BackgroundJob&)> work);
  ~BackgroundJob() { Stop(); }

  void Cancel();
  // Cancels, and waits until the kernels that are being compiled are done.
  void Stop();
  bool ended() const;

  // For the job's own thread. Waits for its turn, and calls `step` with settings whose hooks pause
  // and cancel it. Returns false if it was cancelled.
  bool RunAs(Kind kind, Settings settings, const std::function<void(const Settings&)>& step);

  // While one lives, and a moment longer, jobs start no more compiling.
  struct Pause {
    Pause();
    ~Pause();
  };

  // Makes the process stop all jobs as it exits. That works best if its main thread calls this.
  static void StopAllAtExit();

 private:
  static void StopAll();

  const pid_t process_;
  bool cancelled_ = false, ended_ = false;
  std::thread thread_;
};

}  // namespace ci8
