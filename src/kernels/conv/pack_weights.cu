// Packs weights that the caller passes. One thread moves one.
//
// The host defines Element, Layout() and Strides().
namespace ci8 {

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const int64 index = GlobalThread(), from = Layout().Source(index, Strides());
  AwaitPreviousKernel();
  if (index >= Layout().Count()) return;
  static_cast<Element*>(params.output)[index] =
      from < 0 ? Element{} : static_cast<const Element*>(params.input)[from];
}

}  // namespace ci8
