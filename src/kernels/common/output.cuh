// Stores a kernel's results. For the `dual` tactic, the host defines SecondOutput and
// SecondEpilogue<V>, and the same results also go through the layer that comes next.
#pragma once

namespace ci8 {

template <class Result, int V>
void StoreOutput(const KernelParams& params, int row, int channel,
                 const Pack<typename Result::Element, V>& pack) {
#ifdef HAS_SECOND_OUTPUT
  Result::Store(params.layers[0].output, row, channel, pack);
  using Steps = SecondEpilogue<4>;
  Pack<SecondOutput::Element, V> second;
#pragma unroll
  for (int i = 0; i < V / 4; ++i) {
    Steps::Constants constants;
    Steps::Operands operands;
    constants.Load(params, channel + 4 * i);
    operands.Load(params, row, channel + 4 * i);
    second.SetFour(
        i, ApplyToPack<Steps, SecondOutput::Element>(pack.Four(i), params, constants, operands));
  }
  SecondOutput::Store(params.output, row, channel, second);
#else
  Result::Store(params.output, row, channel, pack);
#endif
}

}  // namespace ci8
