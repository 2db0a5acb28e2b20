// The part of Instances that finds faster kernels, behind the calls or while the user waits.
#include <algorithm>
#include <cstdio>
#include <system_error>

#include "engine/instances.h"
#include "support/error.h"
#include "tuner/draft.h"
#include "tuner/narrow.h"
#include "tuner/saved_picks.h"
#include "tuner/tuner.h"

namespace ci8 {

using Tuning = Settings::Tuning;

// Under mutex_.
void Instances::StartJob(Entry& entry, std::function<void(BackgroundJob&)> work) {
  jobs_.remove_if([](const Job& job) { return job->ended(); });
  auto guarded = [work = std::move(work),
                  announcement = workshop_.AnnounceTuning()](BackgroundJob& job) {
    try {
      work(job);
    } catch (const OutOfMemory&) {
      // The caller needs the memory more, and its kernels work.
    } catch (const std::exception& error) {
      std::fprintf(stderr, "tvm_cudnn_int8: tuning in the background stopped: %s\n", error.what());
    }
  };
  try {
    entry.job = jobs_.emplace_back(std::make_shared<BackgroundJob>(guarded));
  } catch (const std::system_error&) {
    // There is no thread to be had, and the caller can still wait for tuning.
  }
}

// Under mutex_.
void Instances::StartImproving(Entry& entry, bool redraft) {
  const Stages& stages = entry.instance->schedule().stages();
  // A size that the cache had served needed no kernels for any size, but the next one may.
  const bool prepares = any_size_ && !any_size_->ready();
  if ((stages.tuned && !prepares) || workshop_.settings().tuning != Tuning::kBackground) return;
  StartJob(entry, [this, batch = entry.batch, running = stages.picks(), redraft, prepares,
                   tuned = stages.tuned](BackgroundJob& job) {
    if (prepares) PrepareForAnySize(job, batch);
    if (!tuned) Improve(job, batch, running, redraft);
  });
}

void Instances::PrepareForAnySize(BackgroundJob& job, int batch) {
  job.RunAs(BackgroundJob::kDrafting, workshop_.settings(), [&](const Settings& settings) {
    const cuda::Device::Scope scope(device());
    any_size_->PicksFor(AssignmentFor(batch, settings));
  });
}

void Instances::Improve(BackgroundJob& job, int batch, std::vector<Pick> running, bool redraft) {
  // A new graph of cuDNN's work would need a capture, at a time that the caller cannot foresee.
  const bool can_swap = std::none_of(running.begin(), running.end(), [](const Pick& pick) {
    return pick.choice.best().uses_cudnn();
  });
  for (const auto kind : {BackgroundJob::kDrafting, BackgroundJob::kTuning}) {
    if (kind == BackgroundJob::kDrafting && !(redraft && can_swap)) continue;
    const bool done = job.RunAs(kind, workshop_.settings(), [&](const Settings& settings) {
      const cuda::Device::Scope scope(device());
      const Assignment assignment = AssignmentFor(batch, settings);
      Stages stages = kind == BackgroundJob::kDrafting ? Redraft(assignment, running)
                                                       : Tune(assignment, &running);
      running = stages.picks();
      if (can_swap) Replace(assignment, std::move(stages), &job);
    });
    if (!done) return;
  }
}

// A job replaces only the instance that it was started for.
void Instances::Replace(const Assignment& assignment, Stages stages, const BackgroundJob* job) {
  const std::string picks = WritePicks(stages.picks());
  auto instance = std::make_shared<Instance>(assignment, std::move(stages));
  std::shared_ptr<Instance> narrow;
  {
    std::lock_guard lock(mutex_);
    const auto entry = Find(assignment.batch);
    if (entry == entries_.end() || (job && entry->job.get() != job)) return;
    if (!job && entry->job) std::exchange(entry->job, nullptr)->Cancel();
    workshop_.Keep(NameOf(assignment.batch), picks);
    std::swap(entry->instance, instance);
    std::swap(entry->narrow, narrow);  // its bits may be others
    entry->search = std::min(entry->search, Search::kWanted);
    if (std::exchange(entry->captured, false)) instance = nullptr;
  }
  // Freeing the old ones waits for the GPU, which is no job for a call that still holds them.
  while (instance.use_count() > 1 || narrow.use_count() > 1) {
    assignment.settings.check_interrupt();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Instances::NoteOverlap(int batch) {
  std::lock_guard lock(mutex_);
  const auto entry = Find(batch);
  if (entry == entries_.end() || entry->search > Search::kWanted) return;
  entry->search = Search::kWanted;
  const Schedule& schedule = entry->instance->schedule();
  const bool is_improving = entry->job && !entry->job->ended();
  if (workshop_.settings().tuning != Tuning::kBackground || is_improving || !schedule.is_small())
    return;
  entry->search = Search::kBegun;
  StartJob(*entry, [this, batch, instance = std::weak_ptr(entry->instance),
                    running = schedule.stages().picks()](BackgroundJob& job) {
    job.RunAs(BackgroundJob::kTuning, workshop_.settings(), [&](const Settings& settings) {
      const cuda::Device::Scope scope(device());
      SeekNarrow(AssignmentFor(batch, settings), instance, running);
    });
  });
}

// `running` are the picks of `instance`, which may be replaced meanwhile.
void Instances::SeekNarrow(const Assignment& assignment, const std::weak_ptr<Instance>& instance,
                           const std::vector<Pick>& running) {
  std::optional<Stages> stages = TuneNarrow(assignment, running);
  auto narrow = stages ? std::make_shared<Instance>(assignment, std::move(*stages)) : nullptr;
  const std::shared_ptr<Instance> served = instance.lock();
  std::lock_guard lock(mutex_);
  const auto entry = Find(assignment.batch);
  if (entry == entries_.end() || entry->instance != served) return;
  std::swap(entry->narrow, narrow);
  entry->search = Search::kEnded;
}

// This thread takes the work over, with every core, and with errors and Ctrl-C for the caller.
void Instances::WaitForTuning() {
  if (workshop_.settings().tuning == Tuning::kOff) return;
  std::lock_guard waiting(waiting_mutex_);
  const BackgroundJob::Pause pause;
  WaitForFastest();
  WaitForNarrow();
}

void Instances::WaitForFastest() {
  std::vector<std::pair<int, Job>> untuned;
  {
    std::lock_guard lock(mutex_);
    for (const Entry& entry : entries_) {
      if (!entry.instance->schedule().stages().tuned) untuned.push_back({entry.batch, entry.job});
    }
  }
  for (const auto& [batch, job] : untuned) {
    if (job) job->Stop();
    const Assignment assignment = AssignmentFor(batch, workshop_.settings());
    Replace(assignment, Tune(assignment), nullptr);
  }
}

void Instances::WaitForNarrow() {
  std::vector<Entry> wanting;
  {
    std::lock_guard lock(mutex_);
    for (Entry& entry : entries_) {
      const bool is_open = entry.search == Search::kWanted || entry.search == Search::kBegun;
      if (!is_open || !entry.instance->schedule().is_small()) continue;
      entry.search = Search::kBegun;
      wanting.push_back(entry);
    }
  }
  for (const Entry& entry : wanting) {
    if (entry.job) entry.job->Stop();
    SeekNarrow(AssignmentFor(entry.batch, workshop_.settings()), entry.instance,
               entry.instance->schedule().stages().picks());
  }
}

}  // namespace ci8
