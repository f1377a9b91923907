// The kernels' only way to the hardware. tests/emulator has a header of the same name.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cassert>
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

// For instructions that came with sm_80. `describe_device` keeps older builds from reaching them.
#if __CUDA_ARCH__ >= 800
#define TORCH_RNN_ASM_80(...) asm volatile(__VA_ARGS__)
#else
#define TORCH_RNN_ASM_80(...) __trap()
#endif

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

// The current device, and the build of the library that `kernel` is from.
template <class Argument>
Device describe_device(void (*kernel)(Argument)) {
  thread_local std::map<int, Device> known;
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
  const int generation = device_attribute(cudaDevAttrComputeCapabilityMajor);
  return known[index] = {.processors = device_attribute(cudaDevAttrMultiProcessorCount),
                         .shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                         .has_tensor_cores = is_built && built.ptxVersion >= 80,
                         .can_launch_teams = device_attribute(cudaDevAttrCooperativeLaunch) != 0,
                         .has_kernels = is_built,
                         .has_bfloat16 = generation >= 8,
                         .workspace_bytes = generation >= 9 ? 32 << 20 : 4 << 20};  // as cuBLAS's manual advises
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
  const dim3 blocks(grid.x, grid.y);
  if (grid.cooperative) {
    int each = 0;
    check_launch(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, grid.threads, grid.shared_bytes));
    if (grid.x * grid.y > int64_t{each} * device_attribute(cudaDevAttrMultiProcessorCount))
      check_launch(cudaErrorCooperativeLaunchTooLarge);
    void* arguments[]{const_cast<Argument*>(&argument)};
    check_launch(
        cudaLaunchCooperativeKernel(kernel, blocks, grid.threads, arguments, grid.shared_bytes, current_stream()));
  } else {
    kernel<<<blocks, grid.threads, grid.shared_bytes, current_stream()>>>(argument);
    check_launch(cudaGetLastError());
  }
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

TORCH_RNN_DEVICE uint32_t shared_address(int byte) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(&shared_element<unsigned char>(byte)));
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

// Relaxed accesses to global memory that other blocks use meanwhile. Each word is atomic; four together are not.
TORCH_RNN_DEVICE void store_word(uint32_t* to, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(__cvta_generic_to_global(to)), "r"(word) : "memory");
}

TORCH_RNN_DEVICE void store_words(uint32_t* to, const FourWords& four) {
  const uint32_t* words = four.words;
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

TORCH_RNN_DEVICE FourWords load_words(const uint32_t* from) {
  FourWords four;
  uint32_t* words = four.words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return four;
}

// In a loop that waits for another block. Only in a cooperative launch is that block sure to run.
TORCH_RNN_DEVICE void let_other_blocks_run() {}

// The host sees a device-side assertion.
TORCH_RNN_DEVICE void abort_for_silent_block() {
  __assert_fail("torch_rnn: a block waited in vain for another; use backend='stepwise'", __FILE__, __LINE__, "");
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

// ldmatrix, by a whole warp. Lane 8j + r names the 16 aligned bytes of row r of matrix j.
template <int kMatrices>
TORCH_RNN_DEVICE Fragment<kMatrices> load_matrices(int byte) {
  Fragment<kMatrices> fragment{};
  [[maybe_unused]] uint32_t* to = fragment.registers;
  if constexpr (kMatrices == 4) {
    TORCH_RNN_ASM_80("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]),
                     "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(byte)) : "memory");
  } else {
    static_assert(kMatrices == 2);
    TORCH_RNN_ASM_80("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(to[0]),
                     "=r"(to[1]) : "r"(shared_address(byte)) : "memory");
  }
  return fragment;
}

// sums[16, 8] += a[16, k] b[k, 8], by a whole warp, where k is 32 bytes deep.
template <Math kMath>
TORCH_RNN_DEVICE void mma(float (&sums)[4], const Fragment<4>& a, const Fragment<2>& b) {
#define TORCH_RNN_MMA(shape, type)                                                                         \
  TORCH_RNN_ASM_80("mma.sync.aligned." shape ".row.col.f32." type "." type                                 \
                   ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(sums[0]), \
                   "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a.registers[0]), "r"(a.registers[1]), \
                   "r"(a.registers[2]), "r"(a.registers[3]), "r"(b.registers[0]), "r"(b.registers[1]))
  if constexpr (kMath == Math::kFloat16) {
    TORCH_RNN_MMA("m16n8k16", "f16");
  } else if constexpr (kMath == Math::kBFloat16) {
    TORCH_RNN_MMA("m16n8k16", "bf16");
  } else {
    static_assert(kMath == Math::kTf32);
    TORCH_RNN_MMA("m16n8k8", "tf32");
  }
#undef TORCH_RNN_MMA
}

// To the nearest, since mma would cut the low bits off.
TORCH_RNN_DEVICE uint32_t to_tf32(float value) {
  uint32_t bits = 0;
  TORCH_RNN_ASM_80("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

TORCH_RNN_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
TORCH_RNN_DEVICE float from_bits(uint32_t bits) { return __uint_as_float(bits); }
TORCH_RNN_DEVICE float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
TORCH_RNN_DEVICE float from_bfloat16(uint16_t bits) { return __bfloat162float(__ushort_as_bfloat16(bits)); }
TORCH_RNN_DEVICE uint16_t to_float16(float value) { return __half_as_ushort(__float2half_rn(value)); }
TORCH_RNN_DEVICE uint16_t to_bfloat16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

}  // namespace torch_rnn::cuda
