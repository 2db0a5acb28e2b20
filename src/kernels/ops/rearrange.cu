// Copies elements through views: a rearrangement's parts, or the rows that an embedding picks. One
// thread handles kVector channels of one row.
//
// The host defines Output, Epilogue<V>, kVector, kEmbeds, the views, and Views, which lists them.
namespace ci8 {

// The largest power of two, up to kVector, that a pixel's first index is a multiple of.
constexpr int kKnownChannels = KnownOr(Output::kChannels, 1);
constexpr int kUnit = Min(kVector, kKnownChannels & -kKnownChannels);

template <class Loaded, class First, class... Others>
void LoadParts(Loaded& pack, const KernelParams& params, unsigned row, int channel) {
  // Backwards, since the first part that is inside counts.
  if constexpr (sizeof...(Others) > 0) LoadParts<Loaded, Others...>(pack, params, row, channel);
  First::template LoadInto<kVector, 0, kUnit>(pack, params, First::Start(row / Output::kPixels),
                                              row % Output::kPixels * Output::kChannels + channel,
                                              Output::kChannels - channel);
}

template <class Indices, class Table>
auto LoadRow(const KernelParams& params, unsigned row, int channel) {
  using Element = typename Table::Element;
  constexpr auto kRows = Table::template Axis<0>::kSize;
  const int image = row / Output::kPixels;
  int index = *Indices::Address(
      params, Indices::Start(image) + Indices::template Offset<0>(params, row % Output::kPixels));
  if (index < 0) index += kRows;
  if (index < 0 || index >= kRows) {
    // All ones is a NaN in both widths.
    return Pack<Element, kVector>::Filled(kIsFloat<Element> && channel < Output::kChannels ? ~0u
                                                                                           : 0);
  }
  const Place start = Table::Start(image) + Table::template Offset<0>(params, index);
  return Table::template Load<kVector>(params, start, channel);
}

template <class... Parts>
auto Compute(ViewList<Parts...>, const KernelParams& params, unsigned row, int channel) {
  if constexpr (kEmbeds) {
    return LoadRow<Parts...>(params, row, channel);
  } else {
    auto pack = Pack<View0::Element, kVector>::Filled(params.fill);
    LoadParts<decltype(pack), Parts...>(pack, params, row, channel);
    return pack;
  }
}

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const int vectors = Output::kPaddedChannels / kVector;
  // Neighbouring threads should touch neighbouring bytes of a planar tensor.
  const int run = Output::kStorage == kNchw ? Output::kPixels : 1;
  const int64 thread = GlobalThread(), row = thread / run / vectors * run + thread % run;
  const int channel = thread / run % vectors * kVector;
  using Steps = Epilogue<kVector>;
  Steps::Constants constants;
  constants.Load(params, channel);
  ShareTables<Steps>(params);
  AwaitPreviousKernel();
  if (row >= params.batch * Output::kPixels) return;

  Steps::Operands operands;
  operands.Load(params, row, channel);
  const auto pack = Compute(Views{}, params, row, channel);
  Output::Store(params.output, row, channel,
                ApplyToPack<Steps, Output::Element>(pack, params, constants, operands));
}

}  // namespace ci8
