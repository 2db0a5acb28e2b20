#include "tactics/common/row_teams.h"

#include <algorithm>
#include <cmath>

#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kMostOfARow = 32, kMostOfAllRows = 64;  // values in a thread's registers
constexpr int kSmallestBlock = 128;

// In cycles: a multiprocessor's share of all instructions, and the latency of one thread's.
double Estimate(const Rows& rows, int lanes, int each, const cuda::Gpu& gpu) {
  const int64_t values = RoundUp(CeilDiv(rows.span, lanes), rows.vector);
  const double exchange = 4 * std::log2(std::min(lanes, 32)) + (lanes > 32 ? 30 + lanes / 8 : 0);
  const bool splits_sectors = lanes * rows.vector < std::min(rows.span, 32);
  const double thread = 30 + 5 * values + each * (values * (splits_sectors ? 16 : 10) + exchange);
  return thread * (CeilDiv(rows.count, each) * lanes / (128.0 * gpu.multiprocessors) + 3);
}

}  // namespace

std::vector<Knobs> ProposeTeams(const Rows& rows, int most_rows, size_t most,
                                const cuda::Gpu& gpu) {
  std::vector<std::pair<double, Knobs>> estimates;
  for (int lanes : {1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 512}) {
    const int64_t values = RoundUp(CeilDiv(rows.span, lanes), rows.vector);
    if (values > kMostOfARow || lanes * rows.vector >= 2 * rows.span) continue;
    for (int each = 1; each <= most_rows && each * values <= kMostOfAllRows; each *= 2) {
      estimates.push_back({Estimate(rows, lanes, each, gpu),
                           {{"vector", rows.vector}, {"lanes", lanes}, {"rows", each}}});
    }
  }
  return Cheapest(std::move(estimates), most);
}

KernelSpec SpecifyTeams(std::string file, int64_t teams, const Knobs& knobs) {
  const int lanes = knobs.at("lanes");
  KernelSpec spec;
  spec.file = std::move(file);
  spec.threads = lanes > 32 ? lanes : kSmallestBlock;
  spec.blocks = CeilDiv(teams * lanes, spec.threads);
  spec.definitions.Define(knobs).Define("kThreads", spec.threads);
  return spec;
}

}  // namespace ci8
