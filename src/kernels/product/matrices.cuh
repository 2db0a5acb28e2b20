// Products and attention read views of [groups, rows, columns] as one matrix for each group.
#pragma once

#include "view.cuh"

namespace ci8 {

struct Group {
  int image, index;
};

// Counting through the groups of all images.
template <class View>
Group GroupOf(unsigned number) {
  const unsigned groups = View::template Axis<0>::kSize;
  return {int(number / groups), int(number % groups)};
}

template <class View>
struct Matrix {
  using Element = typename View::Element;
  static constexpr auto kRows = View::template Axis<1>::kSize;
  static constexpr auto kColumns = View::template Axis<2>::kSize;
  // Whether the elements of a column lie side by side, more than those of a row.
  static constexpr bool kByColumn =
      !View::kLooksUpPixels && View::template Axis<1>::kRun > View::template Axis<2>::kRun;
  const KernelParams& params;
  Place start;
  int image, zero_point;
  float scale;

  Matrix(const KernelParams& params, const Group& group)
      : params(params),
        start(View::Start(group.image) + View::template Offset<0>(params, group.index)),
        image(group.image),
        zero_point(View::Of(params).zero_point),
        scale(View::Of(params).scale) {}

  // Nothing lies outside these views, and saying so saves the test.
  template <int A>
  Place Moved(const Place& from, int index) const {
    const Place offset = View::template Offset<A>(params, index);
    return {from.pixel + offset.pixel, from.channel + offset.channel};
  }

  Place Row(int row) const { return View::LookUp(params, Moved<1>(start, row), image); }
  Place At(int row, int column) const { return Moved<2>(Row(row), column); }

  float Value(int row, int column) const {
    Pack<Element, 4> pack{};
    pack.Read(0, View::Address(params, At(row, column)));
    return View::Value(params, pack, 0);
  }

  // V elements of a row, or of a column if A is 1, from a multiple of V. Past the end is `fill`.
  template <int V, int A = 2>
  Pack<Element, V> Along(int line, unsigned first, unsigned fill = 0) const {
    constexpr auto kSize = View::template Axis<A>::kSize;
    auto pack = Pack<Element, V>::Filled(fill);
    View::template LoadInto<V, A>(pack, params, A == 2 ? Row(line) : Moved<2>(start, line), first,
                                  kSize - int(first));
    return pack;
  }
};

}  // namespace ci8
