#include "async.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "fibers.h"
#include "layouts.h"

namespace emulator::async {
namespace {

// Dynamic shared memory is promised 16-byte alignment and no more.
constexpr uint32_t kSharedStart = 1024 + 16;

struct BoxCopy {
  uint32_t address;
  std::vector<char> bytes;
};

struct Barrier {
  int arrivals, missing, bytes = 0, parity = 0;
  std::vector<BoxCopy> copies;

  void settle() {
    if (!missing && !bytes) missing = arrivals, parity ^= 1;
  }
};

// The wgmmas of one thread between two commits.
struct Group {
  std::map<float*, std::vector<float>> sums;
  std::vector<std::pair<const uint32_t*, std::array<uint32_t, 4>>> left_registers;
  std::vector<std::pair<uint32_t, uint32_t>> read;  // stretches of shared memory
};

struct Queue {
  std::deque<Group> committed;
  Group open;
  bool fenced = false;
};

std::map<const void*, Barrier> barriers;
std::map<unsigned, Queue> queues;
std::vector<char> proxy;

char* in_proxy(uint32_t address, size_t bytes) {
  if (proxy.empty()) proxy.assign(dynamic_shared_bytes(), '\xff');
  if (address < kSharedStart || address - kSharedStart + bytes > proxy.size()) fail("an address outside shared memory");
  return proxy.data() + (address - kSharedStart);
}

void write_both_views(uint32_t address, const std::vector<char>& bytes) {
  memcpy(in_proxy(address, bytes.size()), bytes.data(), bytes.size());
  memcpy(dynamic_shared() + (address - kSharedStart), bytes.data(), bytes.size());
}

Barrier& initialised(const void* barrier) {
  if (!barriers.count(barrier)) fail("an mbarrier was not initialised");
  return barriers.at(barrier);
}

bool is_being_read(uint32_t begin, uint32_t end) {
  const auto reads = [&](const Group& group) {
    return std::any_of(group.read.begin(), group.read.end(), [&](auto r) { return r.first < end && begin < r.second; });
  };
  return std::any_of(queues.begin(), queues.end(), [&](const auto& entry) {
    return reads(entry.second.open) || std::any_of(entry.second.committed.begin(), entry.second.committed.end(), reads);
  });
}

// A warp's share of both operands. Its lane 0 gathers them for all.
float left[16][16], right[16][256];

void gather(const Product& product, const Message* lanes, Group& group) {
  const auto read = [&](uint64_t descriptor, int first, int count, bool mn_major, auto place) {
    // With a base offset of 0, which is all that is modelled, an operand starts in the first row of the pattern.
    if (descriptor >> 49 & 7 || (descriptor & 0x3fff) << 4 & 0x380) fail("an operand is off its swizzle's grid");
    uint32_t begin = UINT32_MAX, end = 0;
    for (int i = 0; i < count * 16; ++i) {
      const uint32_t address = operand_address(descriptor, first + i / 16, i % 16, mn_major);
      uint16_t bits;
      memcpy(&bits, in_proxy(address, 2), 2);
      place(i / 16, i % 16) = product.widen(bits);
      begin = std::min(begin, address), end = std::max(end, address + 2);
    }
    group.read.emplace_back(begin, end);
  };
  read(product.right, 0, product.columns, product.right_is_mn_major,
       [](int n, int k) -> float& { return right[k][n]; });
  if (!product.left_registers) {
    return read(product.left, thread() % 128 / 32 * 16, 16, false, [](int m, int k) -> float& { return left[m][k]; });
  }
  for (int i = 0; i < 32 * 8; ++i) {
    const Place place = wgmma_a(i / 8, i % 8);
    left[place.row][place.column] = product.widen(lanes[i / 8].words[i % 8 / 2] >> i % 2 * 16);
  }
}

}  // namespace

void begin_block() { barriers.clear(), queues.clear(), proxy.clear(); }

const char* unfinished() {
  for (const auto& [_, barrier] : barriers) {
    if (!barrier.copies.empty()) return "the block ended during a copy into its shared memory";
  }
  for (const auto& [_, queue] : queues) {
    if (!queue.committed.empty() || !queue.open.sums.empty()) return "the block ended during a wgmma";
  }
  return nullptr;
}

uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - dynamic_shared() + kSharedStart;
}

void fence_proxy() { memcpy(in_proxy(kSharedStart, 0), dynamic_shared(), dynamic_shared_bytes()); }

void init_barrier(const void* barrier, int arrivals) {
  if (shared_address(barrier) % 8) fail("a misaligned mbarrier");
  in_proxy(shared_address(barrier), 8);
  barriers[barrier] = {arrivals, arrivals};
}

void arrive(const void* address, int expected_bytes) {
  Barrier& barrier = initialised(address);
  if (!barrier.missing) fail("an mbarrier had too many arrivals");
  barrier.bytes += expected_bytes, --barrier.missing;
  barrier.settle();
  // Whoever waited for this acts on it at once, which shows an arrival that came too early. A producer goes on
  // instead, and so is as far ahead as its own waits let it be.
  if (!expected_bytes) give_way();
}

void wait_for_phase(const void* address, int parity) {
  Barrier& barrier = initialised(address);
  wait_until([&] {
    if (barrier.parity == parity && !barrier.copies.empty()) {
      for (const BoxCopy& copy : barrier.copies)
        write_both_views(copy.address, copy.bytes), barrier.bytes -= copy.bytes.size();
      barrier.copies.clear();
      barrier.settle();
    }
    return barrier.parity != parity;
  });
}

bool is_valid(const TensorMap& map) {
  bool valid =
      reinterpret_cast<uintptr_t>(map.data) % 16 == 0 && map.box[0] % 8 == 0 && 2 * map.box[0] <= map.swizzle_bytes;
  for (int axis = 0; axis < 4; ++axis) {
    valid &= map.sizes[axis] >= 1 && map.sizes[axis] <= uint64_t{1} << 32 && map.box[axis] >= 1 && map.box[axis] <= 256;
    valid &= axis == 0 || (map.strides[axis] && map.strides[axis] % 16 == 0 && map.strides[axis] < uint64_t{1} << 40);
  }
  return valid;
}

void start_box_copy(char* to, const TensorMap& map, const void* barrier, const int (&corner)[4]) {
  const uint32_t address = shared_address(to), elements = map.box[0] * map.box[1] * map.box[2] * map.box[3];
  if (address % 128) fail("a misaligned box");
  if (is_being_read(address, address + 2 * elements)) fail("a copy overwrote what a wgmma was reading");
  BoxCopy copy = {address, std::vector<char>(2 * elements)};
  for (uint32_t i = 0; i < elements; ++i) {
    uint64_t offset = 0;
    bool inside = true;
    for (uint32_t axis = 0, rest = i; axis < 4; rest /= map.box[axis++]) {
      const uint64_t position = corner[axis] + int64_t{rest % map.box[axis]};
      inside &= position < map.sizes[axis], offset += position * map.strides[axis];
    }
    if (inside) memcpy(&copy.bytes.at(swizzled(address + 2 * i, map.swizzle_bytes) - address), map.data + offset, 2);
  }
  write_both_views(address, std::vector<char>(2 * elements, '\xff'));
  initialised(barrier).copies.push_back(std::move(copy));
}

void wgmma_fence() { queues[thread()].fenced = true; }

void wgmma(const Product& product) {
  Queue& queue = queues[thread()];
  if (!queue.fenced) fail("a wgmma came before its fence");
  Message mine = {};
  if (const uint32_t* a = product.left_registers) {
    memcpy(mine.words, a, 16);
    queue.open.left_registers.push_back({a, {a[0], a[1], a[2], a[3]}});
  }
  const Message* lanes = exchange(mine);
  if (thread() % 32 == 0) gather(product, lanes, queue.open);
  const int count = product.columns / 2;
  std::vector<float>& sums =
      queue.open.sums.try_emplace(product.sums, product.sums, product.sums + count).first->second;
  std::fill_n(product.sums, count, NAN);
  for (int i = 0; i < count; ++i) {
    const Place place = wgmma_d(thread() % 32, i);
    float sum = product.add ? sums[i] : 0;
    for (int k = 0; k < 16; ++k) sum += left[place.row][k] * right[k][place.column];
    sums[i] = sum;
  }
}

void wgmma_commit() {
  Queue& queue = queues[thread()];
  queue.committed.push_back(std::move(queue.open));
  queue.open = {};
}

void wgmma_wait(int pending) {
  Queue& queue = queues[thread()];
  exchange({});
  for (queue.fenced = false; queue.committed.size() > size_t(pending); queue.committed.pop_front()) {
    for (const auto& [registers, then] : queue.committed.front().left_registers) {
      if (memcmp(registers, then.data(), 16)) fail("registers changed while a wgmma was reading them");
    }
    for (const auto& [registers, sums] : queue.committed.front().sums) std::copy(sums.begin(), sums.end(), registers);
  }
}

}  // namespace emulator::async
