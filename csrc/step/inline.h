// For code that every engine compiles: over vectors on the CPU, and over scalars in a CUDA thread.
#pragma once

#ifdef __CUDACC__
#define TORCH_RNN_INLINE __host__ __device__ __forceinline__
#define TORCH_RNN_OUTLINE __host__ __device__ __noinline__
#define TORCH_RNN_LAMBDA(...) [&](__VA_ARGS__)
#else
#define TORCH_RNN_INLINE inline __attribute__((always_inline))
#define TORCH_RNN_OUTLINE __attribute__((noinline))
#define TORCH_RNN_LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))
#endif
