// The ditfuse._cpu module: picks an instruction set and shares the tokens among threads.
#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "common/binding.h"
#include "cpu/kernels.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#ifdef DITFUSE_AVX_VNNI
#include <cpuid.h>
#endif

namespace py = pybind11;

namespace ditfuse {
namespace {

struct InstructionSet {
  std::string name;
  decltype(&portable::norm_modulate) norm_modulate;
  decltype(&portable::qk_norm_rope) qk_norm_rope;
  decltype(&portable::activation) activation;
  decltype(&portable::quantize_heads) quantize_heads;
  decltype(&portable::dequantize) dequantize;
  decltype(&portable::attention) attention;
  decltype(&portable::int8_attention) int8_attention;
  decltype(&portable::int8_product) int8_product;
};

#define DITFUSE_SET(isa)                                                                                          \
  {#isa,           isa::norm_modulate,  isa::qk_norm_rope, isa::activation, isa::quantize_heads, isa::dequantize, \
   isa::attention, isa::int8_attention, isa::int8_product}

// Those that this processor can run, fastest first.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#ifdef DITFUSE_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
#ifdef DITFUSE_AVX512_BF16
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16")) found.push_back(DITFUSE_SET(avx512_bf16));
      found.push_back(DITFUSE_SET(avx512_vnni));
    }
#endif
    found.push_back(DITFUSE_SET(avx512));
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef DITFUSE_AVX_VNNI
    // Clang's __builtin_cpu_supports learnt this name years after the instructions.
    unsigned features = 0, unused = 0;
    if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & bit_AVXVNNI) {
      found.push_back(DITFUSE_SET(avx_vnni));
    }
#endif
    found.push_back(DITFUSE_SET(avx2));
  }
#endif
  found.push_back(DITFUSE_SET(portable));
  return found;
}

const std::vector<InstructionSet> kInstructionSets = detect();

// Faulting in a new output 4 KiB at a time costs more than the kernel that fills it. Like NumPy, ask for huge pages.
void prefer_huge_pages(const View& out) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  uintptr_t extent = 0;
  for (int axis = 0; axis < 4; ++axis) extent += (out.size[axis] - 1) * out.stride[axis];
  const uintptr_t filled = out.size[0] * out.size[1] * out.size[2] * out.size[3] * (out.dtype == DType::f32 ? 4 : 2);
  if (extent > filled) return;  // A huge page would commit the gaps of a sparse view too.
  const auto start = reinterpret_cast<uintptr_t>(out.data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage,
                  last = (start + extent) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

constexpr int64_t kFloatsPerLine = 16;

// The extra line keeps rows of a power-of-two width from landing on the same cache sets.
int64_t pitch_for(int64_t width) { return ((width + kFloatsPerLine - 1) / kFloatsPerLine + 1) * kFloatsPerLine; }

// Kept for the calling thread's next call, since fresh memory has to be faulted in.
float* scratch_of(size_t floats) {
  thread_local std::vector<float> memory;
  if (memory.size() < floats + kFloatsPerLine) memory.resize(floats + kFloatsPerLine);
  return memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) / sizeof(float) % kFloatsPerLine;
}

template <class Args>
void share_out(void (*kernel)(const Args&, Share), const Args& args, int64_t tokens, int64_t width, int scratch_rows,
               int max_threads) {
  constexpr int64_t kElementsPerThread = 32768;
  const int threads =
      std::max<int64_t>(1, std::min<int64_t>({max_threads, tokens, tokens * width / kElementsPerThread}));
  const int64_t pitch = pitch_for(width), per_thread = scratch_rows * pitch;
  float* scratch = scratch_of(threads * per_thread);
  const py::gil_scoped_release unlocked;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; ++thread) {
    kernel(args, {tokens * thread / threads, tokens * (thread + 1) / threads, scratch + thread * per_thread, pitch});
  }
}

void norm_modulate(const py::tuple& fields, size_t instruction_set, int threads) {
  const NormArgs args = norm_args_from(fields);
  prefer_huge_pages(args.out);
  prefer_huge_pages(args.residual_out);
  share_out(kInstructionSets.at(instruction_set).norm_modulate, args, args.x.size[0] * args.x.size[1], args.x.size[2],
            kNormScratchRows, threads);
}

void qk_norm_rope(const py::tuple& fields, size_t instruction_set, int threads) {
  const RopeArgs args = rope_args_from(fields);
  prefer_huge_pages(args.q_out);
  prefer_huge_pages(args.k_out);
  const int64_t tokens = args.q.size[0] * std::max(args.q.size[1], args.k.size[1]);
  const int64_t width = std::max(args.q.size[2], args.k.size[2]) * args.q.size[3];
  share_out(kInstructionSets.at(instruction_set).qk_norm_rope, args, tokens, width, kRopeScratchRows, threads);
}

void activation(const py::tuple& fields, size_t instruction_set, int threads) {
  const ActivationArgs args = activation_args_from(fields);
  prefer_huge_pages(args.out);
  share_out(kInstructionSets.at(instruction_set).activation, args, args.x.size[0] * args.x.size[1], args.x.size[2],
            kActivationScratchRows, threads);
}

void quantize_heads(const py::tuple& fields, size_t instruction_set, int threads) {
  const HeadsArgs args = heads_args_from(fields);
  share_out(kInstructionSets.at(instruction_set).quantize_heads, args, args.x.size[0] * args.x.size[1],
            args.x.size[2] * args.x.size[3], kHeadsScratchRows, threads);
}

void dequantize(const py::tuple& fields, size_t instruction_set, int threads) {
  const DequantizeArgs args = dequantize_args_from(fields);
  prefer_huge_pages(args.out);
  share_out(kInstructionSets.at(instruction_set).dequantize, args, args.out.size[0], args.out.size[1],
            kDequantizeScratchRows, threads);
}

int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

// Calls body(task, scratch). Tasks are unequal, so each thread takes the next one that is left.
template <class Body>
void for_tasks(int64_t tasks, int64_t scratch_floats, int max_threads, Body body) {
  const int threads = std::min<int64_t>(max_threads, tasks);
  float* scratch = scratch_of(threads * scratch_floats);
  std::atomic<int64_t> next{0};
  const py::gil_scoped_release unlocked;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; ++thread) {
    for (int64_t task; (task = next++) < tasks;) body(task, scratch + thread * scratch_floats);
  }
}

template <class Args>
void share_queries(void (*kernel)(const Args&, AttentionTask), const Args& args, int threads) {
  prefer_huge_pages(args.out);
  const int64_t queries = args.q.size[1], heads = args.q.size[2], sequences = args.q.size[0] * heads;
  const int64_t band = args.block_mask.data ? std::min(args.block_size, queries) : queries;
  int64_t size = kTaskQueries;
  while (size > kWidestStripe && sequences * parts(queries, size) < 4 * threads) size -= kWidestStripe;
  const int64_t per_band = parts(band, size), per_head = parts(queries, band) * per_band;
  const int64_t pitch = pitch_for(args.q.size[3]);
  const int64_t per_thread = 2 * (kTaskQueries + kTileKeys) * pitch + kTileKeys * kWidestStripe;
  for_tasks(sequences * per_head, per_thread, threads, [&](int64_t task, float* scratch) {
    const int64_t sequence = task / per_head, start = task % per_head / per_band * band;
    const int64_t first = start + task % per_band * size, end = std::min({first + size, start + band, queries});
    if (first < end) kernel(args, {sequence / heads, sequence % heads, first, end - first, scratch, pitch});
  });
}

void attention(const py::tuple& fields, size_t instruction_set, int threads) {
  share_queries(kInstructionSets.at(instruction_set).attention, attention_args_from(fields), threads);
}

void int8_attention(const py::tuple& fields, size_t instruction_set, int threads) {
  share_queries(kInstructionSets.at(instruction_set).int8_attention, int8_attention_args_from(fields), threads);
}

// Each task transposes its own weights, so the tokens are split only while there are too few tasks.
void int8_product(const py::tuple& fields, size_t instruction_set, int threads) {
  constexpr int64_t kColumns = kPackedColumns, kFewestTokens = 4 * kBlockTokens, kCachedWords = 1 << 20;
  const ProductArgs args = product_args_from(fields);
  const auto kernel = kInstructionSets.at(instruction_set).int8_product;
  prefer_huge_pages(args.out);
  const int64_t tokens = args.x.size[0] * args.x.size[1], columns = args.out.size[2], across = parts(columns, kColumns);
  const int64_t down = std::min(parts(tokens, kFewestTokens), parts(4 * threads, across));
  const int64_t pitch = pitch_for(parts(args.x.size[2], 2));
  const int64_t panel = kWidestPanel * (pitch + kPanelExtraRows);
  const int64_t packed = panel * std::clamp<int64_t>(kCachedWords / panel, 1, kPackedColumns / kWidestPanel);
  const int64_t per_thread = kBlockTokens * (kWidestBlock + kPackedColumns) + kTurnedRows * pitch + packed;
  for_tasks(across * down, per_thread, threads, [&](int64_t task, float* scratch) {
    const int64_t row = task / across, first = task % across * kColumns, end = std::min(first + kColumns, columns);
    kernel(args, {tokens * row / down, tokens * (row + 1) / down, first, end, scratch, pitch, packed});
  });
}

}  // namespace
}  // namespace ditfuse

PYBIND11_MODULE(_cpu, module) {
  py::list names;
  for (const auto& set : ditfuse::kInstructionSets) names.append(set.name);
  module.attr("instruction_sets") = py::tuple(names);
  module.def("norm_modulate", ditfuse::norm_modulate);
  module.def("qk_norm_rope", ditfuse::qk_norm_rope);
  module.def("activation", ditfuse::activation);
  module.def("quantize_heads", ditfuse::quantize_heads);
  module.def("dequantize", ditfuse::dequantize);
  module.def("attention", ditfuse::attention);
  module.def("int8_attention", ditfuse::int8_attention);
  module.def("int8_product", ditfuse::int8_product);
}
