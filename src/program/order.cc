#include "program/order.h"

#include <algorithm>
#include <map>

namespace ci8 {
namespace {

// In microseconds. A longer kernel fills the GPU alone, and a shorter branch saves less than its
// fork and its join cost.
constexpr double kLongestKernel = 4, kShortestBranch = 3;

using Lists = std::vector<std::vector<int>>;

// For each span, the earlier ones that write what it touches, or read what it writes.
Lists Dependencies(const Region& region, const std::vector<Span>& spans) {
  struct Access {
    int span, first_channel, end_channel;
    bool writes;
  };
  std::vector<std::vector<Access>> by_host(region.tensors.size());
  Lists needs(spans.size());
  for (int span = 0; span < static_cast<int>(spans.size()); ++span) {
    auto touch = [&](int index, bool writes) {
      const Tensor& tensor = region.tensors[index];
      const Access own{span, tensor.first_channel, tensor.first_channel + tensor.channels, writes};
      std::vector<Access>& earlier = by_host[region.HostOf(index)];
      for (const Access& other : earlier) {
        if (other.span != span && (other.writes || writes) &&
            other.first_channel < own.end_channel && own.first_channel < other.end_channel)
          needs[span].push_back(other.span);
      }
      earlier.push_back(own);
    };
    for (int layer = spans[span].first; layer < spans[span].end(); ++layer) {
      for (int tensor : ReadsOf(region.layers[layer])) touch(tensor, false);
    }
    for (int tensor : WritesOf(region, spans[span])) touch(tensor, true);
  }
  return needs;
}

constexpr int kNoTrack = -1;

// Through the spans that have no track yet, from its end back.
std::vector<int> LongestPath(const Lists& needs, const std::vector<double>& times,
                             const std::vector<int>& tracks) {
  std::vector<double> length(needs.size(), -1);
  std::vector<int> from(needs.size(), -1), path;
  for (size_t span = 0; span < needs.size(); ++span) {
    if (tracks[span] != kNoTrack) continue;
    double before = 0;
    for (int need : needs[span]) {
      if (length[need] > before) before = length[need], from[span] = need;
    }
    length[span] = before + times[span];
  }
  const auto last = std::max_element(length.begin(), length.end());
  for (int span = *last < 0 ? -1 : last - length.begin(); span >= 0; span = from[span])
    path.push_back(span);
  return path;
}

// The spans of a track run in turn. The longest path is the first, and each long branch is another.
std::vector<int> Tracks(const Lists& needs, const std::vector<double>& times) {
  std::vector<int> tracks(needs.size(), kNoTrack);
  for (int track = 0;; ++track) {
    const std::vector<int> path = LongestPath(needs, times, tracks);
    double saved = 0;
    for (int span : path) saved += times[span] <= kLongestKernel ? times[span] : 0;
    if (track > 0 && (path.size() < 2 || saved < kShortestBranch)) break;
    for (int span : path) tracks[span] = track;
  }
  for (size_t span = 0; span < needs.size(); ++span) {
    if (tracks[span] != kNoTrack) continue;
    const auto latest = std::max_element(needs[span].begin(), needs[span].end());
    tracks[span] = needs[span].empty() ? 0 : tracks[*latest];
  }
  return tracks;
}

}  // namespace

std::vector<int> WritesOf(const Region& region, const Span& span) {
  std::vector<int> writes;
  for (int index = span.first; index < span.end(); ++index) {
    const int output = region.layers[index].output;
    bool stored = index + 1 == span.end();
    for (size_t later = span.end(); !stored && later < region.layers.size(); ++later) {
      for (int read : ReadsOf(region.layers[later])) stored |= region.HostOf(read) == output;
    }
    if (stored) writes.push_back(output);
  }
  return writes;
}

Order::Order(const Region& region, const std::vector<Span>& spans,
             const std::vector<double>& microseconds) {
  if (spans.empty()) return;
  Lists needs = Dependencies(region, spans);
  const std::vector<int> tracks = Tracks(needs, microseconds);
  if (*std::max_element(tracks.begin(), tracks.end()) == 0) return;
  std::map<int, int> last_of_track;
  for (int span = 0; span < static_cast<int>(spans.size()); ++span) {
    if (last_of_track.count(tracks[span])) needs[span].push_back(last_of_track[tracks[span]]);
    last_of_track[tracks[span]] = span;
    std::sort(needs[span].rbegin(), needs[span].rend());
    std::vector<int>& awaited = awaited_.emplace_back();
    std::vector<bool>& ancestors = ancestors_.emplace_back(span);
    for (int need : needs[span]) {
      if (ancestors[need]) continue;
      awaited.insert(tracks[need] == tracks[span] ? awaited.begin() : awaited.end(), need);
      ancestors[need] = true;
      for (int older = 0; older < need; ++older) {
        if (ancestors_[need][older]) ancestors[older] = true;
      }
    }
  }
}

}  // namespace ci8
