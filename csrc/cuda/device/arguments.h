// What the host and the generated kernels agree on.
//
// This folder is the library of the generated kernels. NVRTC compiles it from memory, so it includes nothing from
// outside.
#pragma once

namespace torch_rnn::device {

using Index = long long;
using Word = unsigned;
using TaggedWord = unsigned long long;  // a word in its low half, and in its high half the turn that it is from

// The dtype of the operands of products. kFloat32 takes three TF32 products for each.
enum class Math : unsigned char { kFloat16, kBFloat16, kTf32, kFloat32 };

// How the blocks of a team hand each other values.
enum class Transport : unsigned char {
  kBlock,    // a team is one block, or its blocks need nothing of each other
  kCluster,  // they write into each other's shared memory
  kGrid,     // through global memory, in a cooperative launch
};

// The widest access to memory is four words.
template <int kCount>
struct alignas(4 * kCount) Words {
  Word at[kCount];
};

// Strides count elements. A sequence begins at the first step that the kernel takes, so its time may run backwards.
struct Array {
  void* data;  // null for a result that nobody wants, or a gradient that is zero
  Index time_stride, row_stride, unit_stride;
  bool is_float32;  // or else it has the weights' dtype. Only states and contexts are told apart as the kernel runs
};

constexpr int kMostArrays = 44, kMostConstants = 32;  // a kernel's parameters have 4 KiB

// The last index of each list is the direction. A kernel takes as many arrays as it has.
template <int kArrays>
struct Arguments {
  int steps, rows;
  int teams;       // of each head and direction. They share the batch
  int time_lanes;  // a kernel without states also shares out the steps, in so many ways

  // [steps, rows], or null. A reset at step t lies between that step and step t - 1.
  const unsigned char *active, *reset;
  const Index* record_index;  // where each token of a packed batch has its record

  TaggedWord* exchange;  // zeros, for a cooperative launch
  bool is_trial;         // a wait that runs out is then given up. Otherwise it aborts the kernel
  bool runs_backwards[2];
  float constants[kMostConstants][2];
  Array arrays[kArrays][2];
};

// to[column] = Σ from[row × row_stride + column]
struct ColumnSum {
  const float* from;
  void* to;
  Index row_stride;
  int rows, columns;
  bool is_float32;  // or else `to` has the weights' dtype
};

struct ColumnSums {
  static constexpr int kMost = 32, kWarps = 16;

  ColumnSum sums[kMost];
};

}  // namespace torch_rnn::device
