// Holds back a kernel that starts early and does not wait for all that it reads.
namespace ci8 {

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams) {
  AwaitPreviousKernel();
  ReleaseNextKernel();
}

}  // namespace ci8
