// The operand of an epilogue that the kernels without TMA fetch to L2 ahead of its use.
#pragma once

#include "jit/source_builder.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/task.h"

namespace ci8 {

// Its step, or -1.
inline int SkipStep(const Task& task) { return WholeOperandStep(*task.region, task.layer(), 4); }

// As kSkipStep and Skip.
inline void DefinePrefetchedSkip(SourceBuilder& definitions, const Task& task) {
  const int step = SkipStep(task);
  definitions.Define("kSkipStep", step)
      .Define("Skip",
              step < 0 ? task.output() : task.region->tensors[task.layer().epilogue[step].tensor]);
}

}  // namespace ci8
