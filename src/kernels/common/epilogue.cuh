// Strings steps together. Loading is apart from applying, so that a kernel can share constants
// among rows and fetch operands early.
#pragma once

#include "expressions.cuh"

namespace ci8 {

// Steps applied in order to V channels of a row. The first reads params.steps[kIndex].
template <int V, int kIndex, class... Steps>
struct Chain {
  static constexpr bool kEmpty = true, kStartsWithIntegers = false, kHasTable = false;
  static void CopyTables(const KernelParams&) {}
  struct Constants {
    static constexpr int kFours = 0;
    void Load(const KernelParams&, int) {}
    template <class Visitor>
    void VisitFours(Visitor&) {}
  };
  struct Operands {
    void Load(const KernelParams&, int, int, const void* = nullptr) {}
    auto Four(int) const { return typename Chain<4, kIndex>::Operands{}; }
  };
  template <class Result, class Value>
  static Pack<Result, V> Apply(const Value (&values)[V], const KernelParams&, const Constants&,
                               const Operands&, Registers = {}) {
    return Pack<Result, V>::From(values);
  }
};

template <int V, int kIndex, class First, class... Others>
struct Chain<V, kIndex, First, Others...> {
  using Rest = Chain<V, kIndex + 1, Others...>;
  using Value = typename First::Value;
  static constexpr bool kEmpty = false, kStartsWithIntegers = kSame<Value, int>;
  static constexpr bool kHasTable = First::kHasTable || Rest::kHasTable;

  static void CopyTables(const KernelParams& params) {
    if constexpr (First::kHasTable) First::Copy(params.steps[kIndex], SharedTable<kIndex>());
    Rest::CopyTables(params);
  }

  struct Constants {
    typename First::template Constants<V> first;
    typename Rest::Constants rest;
    // They consist of kFours vectors of four numbers.
    static constexpr int kFours = decltype(first)::kFours + Rest::Constants::kFours;
    template <class Visitor>
    void VisitFours(Visitor& visit) {
      first.VisitFours(visit);
      rest.VisitFours(visit);
    }
    void Load(const KernelParams& params, int channel) {
      first.Load(params.steps[kIndex], channel);
      rest.Load(params, channel);
    }
  };

  struct Operands {
    typename First::template Operand<V> first;
    typename Rest::Operands rest;
    void Load(const KernelParams& params, int row, int channel, const void* staged = nullptr) {
      first.Load(params.steps[kIndex], row, channel, staged);
      rest.Load(params, row, channel, staged);
    }
    auto Four(int i) const {
      return typename Chain<4, kIndex, First, Others...>::Operands{first.Four(i), rest.Four(i)};
    }
  };

  template <class Result, class Given>
  static Pack<Result, V> Apply(const Given (&given)[V], const KernelParams& params,
                               const Constants& constants, const Operands& operands,
                               Registers registers = {}) {
    if constexpr (First::kSavesTo >= 0) {
      float floats[V];
      int integers[V];
#pragma unroll
      for (int i = 0; i < V; ++i) floats[i] = given[i], integers[i] = Convert<int>(given[i]);
      registers.floats[First::kSavesTo] = floats, registers.integers[First::kSavesTo] = integers;
      return Rest::template Apply<Result>(given, params, constants.rest, operands.rest, registers);
    } else {
      const StepParams& step = params.steps[kIndex];
      Value values[V];
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const Value v = Convert<Value>(given[i]);
        if constexpr (First::kHasTable) {
          values[i] = First::Of(given, i, step, SharedTable<kIndex>());
        } else if constexpr (First::kReadsRegisters) {
          values[i] = First::Apply(v, i, step, constants.first, operands.first, registers);
        } else {
          values[i] = First::template Apply<V>(v, i, step, constants.first, operands.first);
        }
      }
      return Rest::template Apply<Result>(values, params, constants.rest, operands.rest, registers);
    }
  }
};

// Every thread of a block calls this before any applies the chains.
template <class... Chains>
void ShareTables(const KernelParams& params) {
  (Chains::CopyTables(params), ...);
  if constexpr ((Chains::kHasTable || ...)) __syncthreads();
}

// Applies steps to elements as they were stored. Bytes have a short way to floats.
template <class Steps, class Result, class T, int V>
Pack<Result, V> ApplyToPack(const Pack<T, V>& pack, const KernelParams& params,
                            const typename Steps::Constants& constants,
                            const typename Steps::Operands& operands) {
  if constexpr (Steps::kEmpty && kSame<T, Result>) return pack;
  constexpr bool kIntegers = kSame<T, int32> || (!kIsFloat<T> && Steps::kStartsWithIntegers);
  using Value = typename Either<kIntegers, int, float>::Type;
  Value values[V];
#pragma unroll
  for (int i = 0; i < V; ++i) values[i] = pack.template Get<Value>(i);
  return Steps::template Apply<Result>(values, params, constants, operands);
}

// Loads, applies and stores in one go, for kernels with nothing to share.
template <class Steps, class Result, int V>
void ApplyAndStore(const float (&values)[V], const KernelParams& params, int row, int channel) {
  const auto pack = Pack<float32, V>::From(values);
  typename Steps::Constants constants;
  typename Steps::Operands operands;
  constants.Load(params, channel);
  operands.Load(params, row, channel);
  Result::Store(params.output, row, channel,
                ApplyToPack<Steps, typename Result::Element>(pack, params, constants, operands));
}

}  // namespace ci8
