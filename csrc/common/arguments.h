// What Python hands to a kernel. Python has checked shapes, dtypes and overlap; every last stride is 1.
#pragma once

#include <cstdint>

namespace ditfuse {

// The order is that of DTYPE_CODES in ops/_native.py.
enum class DType : int { f32, f16, bf16, i32, i64, boolean, fp8 };

constexpr float kLog2E = 1.4426950408889634f;
// GELU in its tanh form is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.5957691216057308f, kGeluCubic = 0.07135481627260025f;

// A tensor of up to four axes, or none when data is null. Strides are in bytes, and 0 along an axis of size 1.
struct View {
  char* data = nullptr;
  DType dtype = DType::f32;
  int64_t size[4] = {1, 1, 1, 1};
  int64_t stride[4] = {0, 0, 0, 0};
};

// residual_out = residual + gate * x;  out = (norm(residual_out, or else x) * weight + bias) * (1 + scale) + shift
struct NormArgs {
  View x, residual;         // [B, S, C]
  View gate, scale, shift;  // [B|1, G, C]
  View weight, bias;        // [C]
  View index;               // [B|1, S]
  View out, residual_out;   // [B, S, C]; without out, nothing is normed
  View out_scales;          // fp32 [B, S, 1], for an fp8 out: each row is out * its scale
  float eps;
  bool rms, normalize, silu;
};

// out = gelu(x + bias), or with values, silu(x + bias) * (values + values_bias)
struct ActivationArgs {
  View x, values;          // [B, S, C]
  View bias, values_bias;  // [C]
  View out;
  View out_scales;  // as in NormArgs
};

struct RopeArgs {
  View q, k;                // [B, S, H, D]; k may be absent
  View q_weight, k_weight;  // [D] or [H * D]
  View cos, sin;            // fp32 [B|1, S, R / 2]
  View q_out, k_out;
  float eps;
  bool interleaved;
};

// out = softmax(scale * q k^T + key_bias) v
struct AttentionArgs {
  View q, k, v;     // [B, S, H, D]
  View kv_lens;     // [B]
  View key_bias;    // [B|1, S_kv]
  View block_mask;  // bool [B|1, H|1, S / block_size, S_kv / block_size], rounded up
  View out, lse;    // lse is fp32 [B, H, S]
  float scale;
  bool causal;
  int64_t block_size;
};

}  // namespace ditfuse
