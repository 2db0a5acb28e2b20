#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "support/settings.h"
#include "tuner/choice.h"

namespace ci8 {

// A region at one batch size, and the means to make its kernels. The device must be current.
struct Assignment {
  const Region& region;
  int batch;
  Toolchain& toolchain;
  CUdeviceptr constants;  // the region's, on the device
  const Settings& settings;

  // Runs jobs that compile, with the device current. Ctrl-C stops them, and a terminal shows
  // their progress unless `activity` is null.
  void InParallel(const char* activity, const std::vector<std::function<void()>>& jobs) const;
};

// A task, and how it is to run: as the best of its choice.
struct Pick {
  Task task;
  Choice choice;
  bool checked = true;  // whether that code has matched the baseline's output, at any batch size
};

// One task of a region's schedule, ready to launch.
struct Stage : Pick {
  std::unique_ptr<Runner> runner;
};

struct Stages {
  std::vector<Stage> all;
  bool tuned;  // if not, waiting for the tuner may give faster ones

  std::vector<Pick> picks() const { return {all.begin(), all.end()}; }
};

}  // namespace ci8
