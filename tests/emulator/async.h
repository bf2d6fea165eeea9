// Hopper's asynchronous units, after the PTX ISA: mbarriers, the copy engine, and wgmma's queue.
//
// Each finishes as late as the ISA allows, and until then its destination holds NaN. So a missing wait changes
// results. Both units see shared memory through the async proxy, where ordinary writes arrive only at a fence.
#pragma once

#include <cstdint>

namespace emulator::async {

void begin_block();
// What the block has left running, or null.
const char* unfinished();

uint32_t shared_address(const void* pointer);
void fence_proxy();

void init_barrier(const void* barrier, int arrivals);
void arrive(const void* barrier, int expected_bytes);
void wait_for_phase(const void* barrier, int parity);

// Of 16-bit elements, from the innermost axis on.
struct TensorMap {
  const char* data;
  uint64_t sizes[4], strides[4];
  uint32_t box[4], swizzle_bytes;
};

// Whether cuTensorMapEncodeTiled would accept it.
bool is_valid(const TensorMap& map);
void start_box_copy(char* to, const TensorMap& map, const void* barrier, const int (&corner)[4]);

struct Product {
  float* sums;  // this thread's
  int columns;
  const uint32_t* left_registers;  // or null, for the descriptor
  uint64_t left, right;
  bool right_is_mn_major, add;
  float (*widen)(uint16_t);
};

void wgmma_fence();
void wgmma(const Product& product);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator::async
