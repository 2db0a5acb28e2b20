#pragma once

#include <string>
#include <vector>

#include "program/arena.h"
#include "program/program.h"

namespace ci8 {

// A span of layers at one batch size: the unit that a tactic runs and the tuner times.
struct Task {
  const Region* region;
  Span span;
  int batch;

  const Layer& layer(int index = 0) const { return region->layers[span.first + index]; }
  const Layer& last() const { return layer(span.count - 1); }
  // The convolution if there is one, and else the first layer.
  const Layer& main() const;
  const Tensor& input() const { return region->tensors[layer().input]; }
  const Tensor& output() const { return region->tensors[last().output]; }
  int64_t output_rows() const { return batch * output().pixels(); }

  // The tensors that the span reads and does not make.
  std::vector<int> Reads() const;

  // Equal for tasks that the same code serves equally well; leaves out the batch. It is part of
  // saved cache keys, so what it says of an existing layer must not change.
  std::string Signature() const;

  // The least that any tactic must move and compute.
  double Bytes() const;
  double Operations() const;
};

// A tensor and a step, as signatures name them.
std::string Describe(const Tensor& tensor);
const char* ShortName(const Step& step);

// Whether a layer's output is the next layer's input and has no other use.
bool FeedsOnlyNext(const Region& region, int layer);

// Whether the output of a task's layer is a whole tensor, which the rest of it reads just once.
bool IsHandedOn(const Task& task, int index);

// Whether only the next layer's epilogue reads that output, as a skip of its own shape.
bool IsProjection(const Task& task, int index);

// The steps of a task's layers before `end`.
int StepsBefore(const Task& task, int end);

}  // namespace ci8
