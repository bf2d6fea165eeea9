// What Python hands to a kernel. Python has checked shapes, dtypes and overlap; every last stride is 1.
#pragma once

#include <cstdint>

namespace ditfuse {

// The order is that of DTYPE_CODES in ops/_native.py.
enum class DType : int { f32, f16, bf16, i32, i64, boolean, fp8, i8, u8 };

constexpr float kLog2E = 1.4426950408889634f;
// GELU in its tanh form is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.5957691216057308f, kGeluCubic = 0.07135481627260025f;
// The normal distribution's tail beyond a is 2^(a * p(a) - 1), where p has these coefficients, the highest first. They
// are a minimax fit of the relative error, weighted towards a < 4.5. At kTailEnd the tail is below the least float.
#define DITFUSE_NORMAL_TAIL                                                                                  \
  {7.34233452e-10f,  -3.79506702e-08f, 8.16720274e-07f, -9.57110478e-06f, 6.57372293e-05f, -0.000237904984f, \
   -9.22412437e-05f, 0.00706288265f,   -0.0525196604f,  -0.459196031f,    -1.15110683f}
constexpr float kTailEnd = 14;

// A tensor of up to four axes, or none when data is null. Strides are in bytes, and 0 along an axis of size 1.
struct View {
  char* data = nullptr;
  DType dtype = DType::f32;
  int64_t size[4] = {1, 1, 1, 1};
  int64_t stride[4] = {0, 0, 0, 0};
};

// The order is that of NORMS in ops/_arguments.py.
enum class Norm : int { none, rms, layer };

// residual_out = residual + gate * (x_norm(x) * x_weight)
// out = (norm(residual_out, or else x) * weight + bias) * (1 + scale) + shift
struct NormArgs {
  View x, residual;         // [B, S, C]
  View gate, scale, shift;  // [B|1, G, C]
  View weight, bias;        // [C]
  View index;               // [B|1, S]
  View x_weight;            // [C]
  View out, residual_out;   // [B, S, C]; without out, nothing is normed
  View out_scales;          // fp32 [B, S, 1], for an fp8 or int8 out: each row is out * its scale
  float eps;
  bool rms, normalize, silu;
  int group;  // An int8 out is rotated in groups of this many columns.
  Norm x_norm;
  float x_eps;
};

// Numbered as in ops/_activation.py.
enum class Nonlinearity : int { gelu_tanh, gelu_erf, silu };

// out = function(x + bias), or with values, that times (values + values_bias)
struct ActivationArgs {
  View x, values;          // [B, S, C]
  View bias, values_bias;  // [C]
  View out;
  View out_scales;  // This and the next are as in NormArgs.
  int group;
  Nonlinearity function;
};

// out = rotated(norm(x) * weight + bias), for x = q and x = k
struct RopeArgs {
  View q, k;                // [B, S, H, D]; k may be absent
  View q_weight, k_weight;  // [H|1, D]
  View q_bias, k_bias;      // the same
  View cos, sin;            // fp32 [B|1, m, H|1, R / 2], or R wide if per_channel
  View q_out, k_out;
  float eps;
  Norm q_norm, k_norm;
  bool q_across, k_across;  // whether one norm spans all heads
  bool interleaved, per_channel;
  int64_t start;  // The tables rotate the m tokens from this one on.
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

// q and k are int8, and stand for themselves times their scales.
struct Int8AttentionArgs : AttentionArgs {
  View q_scales, k_scales;  // fp32 [B, H, S]
  View v_scales;            // fp32 [B, H, D]. With it, v is fp8 [B, H, D, S], filled up with zeros to 128s of keys.
  bool rounds_values;       // whether the C++ kernel may multiply the values as 16-bit integers
};

// out * out_scales = x - minus, rotated;  dots = the sum of x * along
struct HeadsArgs {
  View x;                 // [B, S, H, D]
  View minus, along;      // fp32 [B, H, D]
  View out;               // int8 [B, S, H, D]
  View out_scales, dots;  // fp32 [B, H, S]
  int group;
};

// The order is that of ACTIVATIONS in ops/_int8_product.py.
enum class Activation : int { none, gelu, swiglu };

// out = activation(x weight^T * x_scales * weight_scales + bias)
struct ProductArgs {
  View x, x_scales;            // int8 [B, S, K] and fp32 [B, S, 1]
  View weight, weight_scales;  // int8 [N, K] and fp32 [N, 1]
  View bias;                   // [N]
  View out;                    // [B, S, N], or half as wide for SwiGLU
  Activation activation;
};

// The order is that of PACKINGS in ops/_dequantize.py.
enum class Packing : int { e4m3, e5m2, nvfp4, q4_0, q8_0, q4_k, q5_k, q6_k };

struct DequantizeArgs {
  View raw;     // bytes [R, n]
  View scales;  // fp32 [R|1, 1]
  View out;     // [R, C]
  Packing packing;
};

}  // namespace ditfuse
