// A libFuzzer target: whatever the loader accepts must run without leaving its buffers.
#include <algorithm>
#include <cctype>
#include <cstring>
#include <random>

#include "program/arena.h"
#include "program/open_sizes.h"
#include "reference/reference.h"
#include "support/checksum.h"
#include "support/error.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace {

constexpr size_t kPreambleSize = 16;

bool IsQuickToRun(const ci8::Region& region) {
  double work = 0;
  for (const ci8::Tensor& tensor : region.tensors) work += tensor.image_bytes();
  for (const ci8::Layer& layer : region.layers) {
    const ci8::Tensor& output = region.tensors[layer.output];
    const double per_pixel = 1.0 * layer.window.taps() * output.channels + layer.weights.size;
    work += output.pixels() * per_pixel;
    if (layer.op == ci8::Layer::Op::kSuppress) work += per_pixel * layer.views[1].size(0);
    for (const ci8::View& view : layer.views) {
      // A product or an attention reads each view again for each row of another.
      double elements = view.axes.size() == 3 ? layer.views[0].size(1) : 1;
      for (size_t axis = 0; axis < view.axes.size(); ++axis) elements *= view.size(axis);
      work += elements;
    }
  }
  return work < 4e6;
}

void Run(const ci8::Region& region) {
  ci8::PlanArena(region, 3);
  if (!IsQuickToRun(region)) return;
  std::vector<std::vector<char>> buffers;
  std::vector<void*> arguments;
  for (const auto* ports : {&region.inputs, &region.outputs}) {
    for (const ci8::Port& port : *ports) {
      arguments.push_back(
          buffers.emplace_back(region.tensors[port.tensor].image_bytes(), 61).data());
    }
  }
  ci8::RunReference(region, 1, arguments);
}

void LoadAndRun(std::string bytes) {
  // Open sizes follow from the bytes, so that each input tries others.
  std::minstd_rand random(ci8::Crc32(bytes));
  try {
    const ci8::Program program(std::move(bytes));
    for (size_t index = 0; index < program.regions().size(); ++index) {
      Run(program.regions()[index]);
      if (const ci8::OpenRegion* open = program.open_region(index)) {
        ci8::Sizes sizes = program.open_sizes()->example();
        for (int64_t& size : sizes) size = random() % 24;
        Run(open->Bind(sizes));
      }
    }
  } catch (const ci8::UsageError&) {
  }
}

// Replaces one number of the header, within the room that the header's padding leaves.
void MutateNumber(uint8_t* data, size_t header_size, std::minstd_rand& random) {
  std::string header(reinterpret_cast<char*>(data), header_size);
  size_t begin = header.find_first_of("0123456789", random() % header_size);
  if (begin == std::string::npos) return;
  while (begin > 0 && std::strchr("-.0123456789", header[begin - 1])) --begin;
  const size_t end = std::min(header.find_first_not_of("-.0123456789", begin), header_size);
  const int64_t choices[] = {int64_t(random() % 18) - 1, int64_t(random() % 16) * 256,
                             (int64_t{1} << random() % 63) - int64_t(random() % 2)};
  header.replace(begin, end - begin, std::to_string(choices[random() % 3]));
  header.resize(header_size, ' ');
  std::memcpy(data, header.data(), header_size);
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  uint32_t header_size = 0;
  if (size >= kPreambleSize) std::memcpy(&header_size, data + 12, sizeof header_size);
  if (header_size == 0 || header_size > size - kPreambleSize || random() % 4 == 0) {
    return LLVMFuzzerMutate(data, size, most);
  }
  MutateNumber(data + kPreambleSize, header_size, random);
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string bytes(reinterpret_cast<const char*>(data), size);
  if (size >= kPreambleSize) {
    // With a right checksum, or nothing behind that check would ever be reached.
    const uint32_t checksum = ci8::Crc32(std::string_view(bytes).substr(kPreambleSize));
    std::memcpy(&bytes[8], &checksum, sizeof checksum);
  }
  LoadAndRun(std::move(bytes));
  return 0;
}
