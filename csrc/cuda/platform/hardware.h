// The precompiled kernels' only way to the hardware. tests/emulator has a header of the same name.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>

#include "cuda/kernels/hardware_types.h"

#define TORCH_RNN_KERNEL(most_threads) __global__ void __launch_bounds__(most_threads)
// A kernel whose block may take all the registers of a processor.
#define TORCH_RNN_LONE_KERNEL(most_threads) __global__ void __launch_bounds__(most_threads, 1)
// A kernel's parameter that is indexed where it lies, and never copied to the stack.
#define TORCH_RNN_IN_PLACE __grid_constant__
#define TORCH_RNN_DEVICE __device__ __forceinline__
#define TORCH_RNN_CALLED __device__ __noinline__
#define TORCH_RNN_PRAGMA(text) _Pragma(#text)
#define TORCH_RNN_UNROLL(times) TORCH_RNN_PRAGMA(unroll(times))

namespace torch_rnn::cuda {

cudaStream_t current_stream();

// Throws unless `status` is success.
void check_launch(cudaError_t status);

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check_launch(cudaGetDevice(&device));
  check_launch(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// Whether the library that `kernel` is from was built for the current device.
template <class Argument>
bool has_code_for_device(void (*kernel)(Argument)) {
  thread_local std::map<int, bool> known;
  int index = 0;
  check_launch(cudaGetDevice(&index));
  if (const auto found = known.find(index); found != known.end()) return found->second;
  cudaFuncAttributes built{};
  const cudaError_t status = cudaFuncGetAttributes(&built, kernel);
  constexpr cudaError_t kWithoutCode[]{cudaErrorNoKernelImageForDevice,
                                       cudaErrorInvalidDeviceFunction,
                                       cudaErrorSymbolNotFound,
                                       cudaErrorInvalidKernelImage,
                                       cudaErrorInvalidPtx,
                                       cudaErrorUnsupportedPtxVersion,
                                       cudaErrorJitCompilerNotFound,
                                       cudaErrorJitCompilationDisabled};
  const bool is_built = std::find(std::begin(kWithoutCode), std::end(kWithoutCode), status) == std::end(kWithoutCode);
  is_built ? check_launch(status) : static_cast<void>(cudaGetLastError());
  return known[index] = is_built;
}

template <class Argument>
void launch(void (*kernel)(Argument), const Grid& grid, const Argument& argument) {
  constexpr int kSharedBytesWithoutAsking = 48 << 10;
  if (grid.x > INT32_MAX || grid.y > UINT16_MAX) check_launch(cudaErrorInvalidConfiguration);
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    // Always the most, so that another thread's smaller launch cannot lower it.
    check_launch(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)));
  }
  kernel<<<dim3(grid.x, grid.y), grid.threads, grid.shared_bytes, current_stream()>>>(argument);
  check_launch(cudaGetLastError());
}

TORCH_RNN_DEVICE int thread_index() { return threadIdx.x; }
TORCH_RNN_DEVICE int block_threads() { return blockDim.x; }
TORCH_RNN_DEVICE int64_t block_x() { return blockIdx.x; }
TORCH_RNN_DEVICE int64_t block_y() { return blockIdx.y; }
TORCH_RNN_DEVICE int64_t grid_x() { return gridDim.x; }
TORCH_RNN_DEVICE int64_t grid_y() { return gridDim.y; }

TORCH_RNN_DEVICE void sync_block() { __syncthreads(); }

// All 32 lanes of the warp must call it.
template <class T>
TORCH_RNN_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(0xFFFFFFFFU, value, lane_mask);
}

// Likewise. Each gets that lane's value.
template <class T>
TORCH_RNN_DEVICE T shuffle_from(T value, int lane) {
  constexpr int kCount = sizeof(T) / sizeof(uint32_t);
  uint32_t words[kCount];
  memcpy(words, &value, sizeof(T));
  TORCH_RNN_UNROLL(kCount)
  for (uint32_t& word : words) word = __shfl_sync(0xFFFFFFFFU, word, lane);
  memcpy(&value, words, sizeof(T));
  return value;
}

// The block's dynamic shared memory, as an array of T.
template <class T>
TORCH_RNN_DEVICE T& shared_element(int index) {
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes)[index];
}

template <class T>
TORCH_RNN_DEVICE T load_shared(int index) {
  return shared_element<T>(index);
}

template <class T>
TORCH_RNN_DEVICE void store_shared(int index, T value) {
  shared_element<T>(index) = value;
}

// From global memory that no thread writes during this launch, so the compiler may move the load past any store.
template <class T>
TORCH_RNN_DEVICE T load_fixed(const T* from) {
  static_assert(alignof(T) == sizeof(uint4));
  constexpr int kCount = sizeof(T) / sizeof(uint4);
  uint4 words[kCount];
  TORCH_RNN_UNROLL(kCount)
  for (int index = 0; index < kCount; ++index) words[index] = __ldg(reinterpret_cast<const uint4*>(from) + index);
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

// Returns x. An addition with an explicit rounding is never contracted, nor is anything across it.
TORCH_RNN_DEVICE float unfused(float x) {
  asm("add.rn.f32 %0, %0, 0f80000000;" : "+f"(x));
  return x;
}

TORCH_RNN_DEVICE double unfused(double x) {
  asm("add.rn.f64 %0, %0, 0d8000000000000000;" : "+d"(x));
  return x;
}

// The special function unit's approximations, good to two units in the last place. They flush denormals.
TORCH_RNN_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TORCH_RNN_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TORCH_RNN_DEVICE float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
TORCH_RNN_DEVICE float from_bfloat16(uint16_t bits) { return __bfloat162float(__ushort_as_bfloat16(bits)); }
TORCH_RNN_DEVICE uint16_t to_float16(float value) { return __half_as_ushort(__float2half_rn(value)); }
TORCH_RNN_DEVICE uint16_t to_bfloat16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

}  // namespace torch_rnn::cuda
