#include "tuner/narrow.h"

#include <algorithm>
#include <cmath>
#include <list>

#include "tuner/draft.h"
#include "tuner/quiet_gpu.h"
#include "tuner/tuner.h"
#include "tuner/whole_run.h"

namespace ci8 {
namespace {

constexpr int kStreams = 4;
constexpr int kRounds = 4, kRunsInRound = 3;
constexpr double kLeastGain = 0.05;

// A schedule on several streams at once.
class Crowd {
 public:
  Crowd(const Assignment& assignment, const std::vector<Pick>& picks)
      : gpu_(QuietGpu::Of(assignment.toolchain.device())) {
    for (Stage& stage : BuildStages(assignment, picks)) runners_.push_back(std::move(stage.runner));
    for (int i = 0; i < kStreams; ++i) {
      WholeRun& run = runs_.emplace_back(assignment, picks);
      graphs_.push_back(run.Graph(runners_));
    }
  }

  double Time() const {
    return gpu_->Time(runs_.front().stream(), [&] { Launch(1); }, [&] { Launch(kRunsInRound); });
  }

 private:
  void Follow(CUstream later, CUstream earlier) const {
    CI8_CUDA(cuEventRecord, event_.get(), earlier);
    CI8_CUDA(cuStreamWaitEvent, later, event_.get(), 0);
  }

  // All begin and end on the first stream.
  void Launch(int times) const {
    const CUstream first = runs_.front().stream();
    for (const WholeRun& run : runs_) Follow(run.stream(), first);
    for (int i = 0; i < times; ++i) {
      auto graph = graphs_.begin();
      for (const WholeRun& run : runs_) graph++->Launch(run.stream());
    }
    for (const WholeRun& run : runs_) Follow(first, run.stream());
  }

  const std::shared_ptr<QuietGpu> gpu_;
  const cuda::Event event_ = cuda::CreateEvent(CU_EVENT_DISABLE_TIMING);
  WholeRun::Runners runners_;
  std::vector<CapturedGraph> graphs_;
  std::list<WholeRun> runs_;  // the last, so that their work ends before the rest is freed
};

bool ServesCrowdFaster(const Assignment& assignment, const std::vector<Pick>& rival,
                       const std::vector<Pick>& holder) {
  const Crowd rivals(assignment, rival), holders(assignment, holder);
  const DiskCache::Turn turn(assignment.toolchain.cache(), assignment.settings.check_interrupt);
  double rivals_time = INFINITY, holders_time = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    rivals_time = std::min(rivals_time, rivals.Time());
    holders_time = std::min(holders_time, holders.Time());
  }
  return rivals_time < holders_time * (1 - kLeastGain);
}

}  // namespace

std::optional<Stages> TuneNarrow(const Assignment& assignment, const std::vector<Pick>& running) {
  Assignment larger = assignment;
  larger.batch *= kStreams;
  const Stages lent = Tune(larger);
  std::vector<Pick> wanted = lent.picks();
  for (Pick& pick : wanted) pick.task.batch = assignment.batch;
  Stages narrow = DraftAlike(assignment, running, wanted);
  const std::vector<Pick> picks = narrow.picks();
  if (SameKernels(picks, running) || !ServesCrowdFaster(assignment, picks, running)) return {};
  return narrow;
}

}  // namespace ci8
