// Reads a tensor through a view, whose tables are arguments.
#pragma once

#include "tensor.cuh"

namespace ci8 {

struct Place {
  int pixel = 0, channel = 0;
  bool inside = true;

  Place operator+(const Place& other) const {
    return {pixel + other.pixel, channel + other.channel, inside && other.inside};
  }
};

// One digit of an index. Unless Table is -1, its offsets are the entries from there on.
template <int Size, int PixelStride, int ChannelStride, int Table>
struct Mode {
  static constexpr int kFactor = Size;

  static Place Offset(int digit, const int* tables) {
    if constexpr (Table == -1)
      return {digit * SizeOf<PixelStride>(), digit * SizeOf<ChannelStride>()};
    const int2 entry = __ldg(reinterpret_cast<const int2*>(tables) + SizeOf<Table>() + digit);
    return {entry.x, entry.y, entry.x >= 0};
  }
};

// Runs of Run indices lie in neighbouring channels, and start on a multiple of Run in both.
template <int Run, class Slowest, class... Others>
struct ViewAxis {
  static constexpr int kRun = Run;
  static constexpr auto kInner = Rounded<unsigned, 1, Others::kFactor...>();
  static constexpr auto kSize = SizeOf<Slowest::kFactor, Others::kFactor...>();

  static Place Offset(unsigned index, const int* tables) {
    const Place offset = Slowest::Offset(index / kInner, tables);
    if constexpr (sizeof...(Others) == 0) {
      return offset;
    } else {
      return offset + ViewAxis<Run, Others...>::Offset(index % kInner, tables);
    }
  }
};

template <int N, class First, class... Others>
struct Nth : Nth<N - 1, Others...> {};
template <class First, class... Others>
struct Nth<0, First, Others...> {
  using Type = First;
};

// Index is its place in KernelParams::views. Indices must lie within their axes.
template <int Index, class Stored, bool Batched, int Pixel, int Channel, int PixelTable,
          class... Axes>
struct View {
  using Source = Stored;
  using Element = typename Stored::Element;
  template <int A>
  using Axis = typename Nth<A, Axes...>::Type;
  static constexpr bool kLooksUpPixels = PixelTable != -1;
  static constexpr int kLast = sizeof...(Axes) - 1;

  static const ViewParams& Of(const KernelParams& params) { return params.views[Index]; }

  template <int A>
  static Place Offset(const KernelParams& params, unsigned index) {
    return Axis<A>::Offset(index, Of(params).tables);
  }

  // The first element of an image. Its `pixel`, with offsets added, is a row of Source.
  static Place Start(int image) {
    return {(Batched ? image * Stored::kPixels : 0) + SizeOf<Pixel>(), SizeOf<Channel>()};
  }

  // Gives a place its real pixel. Only views of three axes need it, once the first two are added.
  static Place LookUp(const KernelParams& params, Place place, int image) {
    if constexpr (kLooksUpPixels) {
      const int first = Batched ? image * Stored::kPixels : 0;
      place.pixel =
          first + __ldg(Of(params).tables + 2 * (SizeOf<PixelTable>() + place.pixel - first));
    }
    return place;
  }

  static const Element* Address(const KernelParams& params, const Place& place) {
    return static_cast<const Element*>(Of(params).data) + Stored::Index(place.pixel, place.channel);
  }

  // Overwrites the pack with those of the `count` elements from index `first` of axis A that are
  // inside. `first` and `count` are multiples of Unit, or `count` is at least V.
  template <int V, int A = kLast, int Unit = V>
  static void LoadInto(Pack<Element, V>& pack, const KernelParams& params, const Place& start,
                       unsigned first, int count = V) {
    constexpr int kRun = Min(Axis<A>::kRun, Unit);
    if constexpr (kRun >= V) {
      if (count <= 0) return;
      const Place at = start + Offset<A>(params, first);
      if (at.inside) pack = Stored::template Load<V>(Of(params).data, at.pixel, at.channel);
    } else if constexpr (kRun >= 4) {
#pragma unroll
      for (int i = 0; i < V / 4; ++i) {
        Pack<Element, 4> four = pack.Four(i);
        LoadInto<4, A>(four, params, start, first + 4 * i, count - 4 * i);
        pack.SetFour(i, four);
      }
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (i >= count) break;
        const Place at = start + Offset<A>(params, first + i);
        if (!at.inside) continue;
        constexpr int kBits = 8 * sizeof(Element);
        pack.word[i * kBits / 32] &= ~(~0u >> (32 - kBits) << i * kBits % 32);
        pack.Read(i, Address(params, at));
      }
    }
  }

  // V elements along axis A, from a multiple of V. Those past its end are zero bits.
  template <int V, int A = kLast>
  static Pack<Element, V> Load(const KernelParams& params, const Place& start, unsigned first) {
    Pack<Element, V> pack{};
    LoadInto<V, A>(pack, params, start, first, Axis<A>::kSize - int(first));
    return pack;
  }

  template <int V>
  static float Value(const KernelParams& params, const Pack<Element, V>& pack, int i) {
    return pack.Float(i, Of(params).zero_point) * Of(params).scale;
  }
};

template <class... Views>
struct ViewList {};

}  // namespace ci8
