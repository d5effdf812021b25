// The CPU kernels. Activations are float32, one token a row. A kernel trusts the arguments that its binding has
// checked.
//
// matmul/       GEMM with integer, FP8 and float weights, their packing, and LoRA
// attention/    RoPE, the KV cache, PagedAttention, FlashAttention for encoders, and MLA
// recurrent/    The causal convolution, the gated delta rule, and Mamba-2's scan
// moe/          Top-k routing, and the fused experts
// elementwise/  Embedding, norms and activations
// sampling/     Penalties, top-k, top-p, grammar masks, and the LM head's shortlist
// simd/         The vector types over which each kernel is written once
// runtime/      The thread pool, working memory, and all-reduce through shared memory
// bindings/     The Python module, its checks of arguments, and the tape
//
// The kernels are batch invariant ("same request, same bits"): `rows` and the number of threads may change how work is
// tiled and shared, but never the precision of a value or the order of a sum. Only dense MLA is exempt.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "runtime/pool.h"
#include "simd/elements.h"

namespace NYBBLE_ISA {

// Rows that are each contiguous, and `stride` elements apart.
template <typename T>
struct Rows {
  T* data;
  int64_t width, stride;
  T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row) const { return {(*this)[row], width, stride}; }
};
using Input = Rows<const float>;
using Output = Rows<float>;

// A contiguous matrix in any of the float types.
struct Table {
  const void* data;
  Element element;
  int64_t rows, width;
};

// kWithZero is a float32 scale whose lowest byte is replaced by the group's own zero point. Its offsets are float32.
enum class ScaleType { kFloat32, kFloat16, kBFloat16, kInt8, kWithZero };

constexpr int size_of(ScaleType type) {
  return type == ScaleType::kInt8 ? 1 : type == ScaleType::kFloat16 || type == ScaleType::kBFloat16 ? 2 : 4;
}

using CodeTable = std::array<float, 16>;

// The form of core/weights.py's IntegerWeight. A group is 16 rows or a multiple of 32, and so are all the rows
// together.
struct IntegerShape {
  int bits;
  int64_t outputs, groups, group_size;
  ScaleType scale_type;
  int zero_point;  // Of all groups.
  bool has_offsets;
  int64_t super_groups;  // May be 0.
  ScaleType super_type;  // kFloat32 or kFloat16
  std::optional<CodeTable> table;

  int64_t rows() const { return groups * group_size; }
  int64_t words_an_output() const { return rows() * bits / 32; }
  // As AWQ's and RTN's weights are.
  bool is_plain() const { return bits % 4 == 0 && scale_type == ScaleType::kWithZero && !has_offsets && !table; }
};

// How codes lie before they are packed: [rows, outputs] of a byte each, or in words as core/codes.py describes.
enum class CodeLayout { kBytes, kRows, kTransposedRows, kInterleavedColumns };

struct PackedCodes {
  const void* data;
  CodeLayout layout;
};

// These two are as in core/codes.py.
struct BitPlane {
  int64_t offset, bits, run;
};

struct BlockCodes {
  std::vector<const uint8_t*> outputs;  // Where each one's blocks begin.
  int64_t block_size, block_bytes;
  std::vector<BitPlane> planes;
  bool is_signed;
};

// A value for each group or super-block of each output. The strides count values.
struct Factors {
  const void* data;
  int64_t group_stride, output_stride;
};

// Only those that a weight's shape calls for are read.
struct GroupFactors {
  Factors scales, zeros, offsets, super_scales, super_offsets;
};

// E4M3 values, with a scale for each output and each `group_size` inputs. The last group may be short.
struct Fp8Shape {
  int64_t outputs, inputs, group_size;
  int64_t groups() const { return (inputs + group_size - 1) / group_size; }
};

// Floats or E4M3 values that are multiplied as 16-bit integers, with a scale for each output and each `group_size`
// inputs, which is a multiple of 32. The last group may be short.
struct Int16Shape {
  bool is_fp8;
  int64_t outputs, inputs, group_size;
  int64_t groups() const { return (inputs + group_size - 1) / group_size; }
};
constexpr int64_t kInt16Group = 512;  // Of floats.

// How a weight wants its activations laid out. See matmul/tiles.h.
struct TileFormat {
  int bits;  // 32 for floats. With 16 or 8, they are rounded to integers, with a scale for each block.
  int block, tile_rows;
  int64_t length;        // Of a row, with any padding.
  const int32_t* order;  // The input at each place in a row, or -1 for none. May be null.
  // Only for int8 in blocks of 32: the groups in a block, and the bits and the zero point of the decoded weights.
  int groups = 0, weight_bits = 0, zero_point = 0;
  float most_norm = 0;  // Only for int16: the Euclidean norm that a block's codes must stay under.
};

using Order = std::vector<int32_t>;
struct PackedWeight;
struct Totals;
using TileKernel = void (*)(const PackedWeight& weight, const uint8_t* panel, const int8_t* tile, int rows,
                            Totals& totals);
// The same for several panels side by side. Their rows follow one another in the totals.
struct Streams;
using StreamKernel = void (*)(const PackedWeight& weight, const Streams& streams, const int8_t* tile, int rows,
                              Totals& totals);
// Writes the weights of one of a panel's outputs.
using Dequantize = void (*)(const PackedWeight& weight, const uint8_t* panel, int output, float* to);

// A weight of any form, as `linear` and `experts` see it. See matmul/panels.h.
struct PackedWeight {
  const uint8_t* panels;
  int64_t panel_bytes, inputs, outputs, group_size;
  const float* bias;  // May be null.
  TileFormat format;
  TileKernel kernel;
  Dequantize dequantize = nullptr;  // Null for floats.
  // What `format` points to. Nobody else can change it, so it is checked only once.
  std::shared_ptr<const Order> order = nullptr;
  StreamKernel stream_kernel = nullptr;
  int streamed_rows = 0;  // The most that it takes.
  // Only for integers. The table has the values of codes as an integer kernel multiplies them: their low bytes, and
  // then any high ones.
  IntegerShape integers{};
  std::array<uint8_t, 32> byte_table{};
};

// An LM head without a bias, in floats or in integers.
using Head = std::variant<Table, PackedWeight>;

// One expert: an MLP, with an ExpertActivation before `down`.
struct Expert {
  std::optional<PackedWeight> gate;
  PackedWeight up, down;
};

// An MoE router's rule, as in backends/operands.py.
struct Routing {
  int64_t top_k;
  bool sigmoid, normalize;
  float scale;
  int64_t groups, topk_groups, scores_per_group;
};

// One matrix's LoRA weights. `down` is [slots, most_rank, inputs], and `up` is [slots, most_rank, outputs].
struct LoraSlots {
  const void *down, *up;
  Element element;
  const int32_t* ranks;
  int64_t slots, most_rank;
};

// One layer's paged KV cache. Keys are [blocks, heads, head_size, block_size], so that a vector's lanes are positions.
// Values are [blocks, heads, block_size, head_size]. Codes lie in pairs, as attention/kv_cache.h explains: their third
// axis is halved, and a fifth is 2.
struct Cache {
  void *keys, *values;
  Element element;  // If there are no scales.
  float* scales;    // [blocks, heads, 2, block_size]: of the keys' codes, then the values'. May be null.
  int code_bits;
  int64_t blocks, heads, head_size, block_size;
};

// MLA's paged KV cache. Both are [blocks, block_size, size].
struct LatentCache {
  void *rotary_keys, *latents;
  Element element;
  int64_t blocks, block_size, rotary_size, latent_size;
};

// The indexer of DeepSeek Sparse Attention (DSA), with its paged keys, which are [blocks, block_size, head_size].
struct Indexer {
  void* keys;
  Element element;
  int64_t block_size, head_size;
  bool interleaved;  // Rotary dimension 2i pairs with 2i + 1.
};

// MLA's weight that expands a latent into each head's key without RoPE and its value, in strips panel_width() wide.
// Keys are [heads, strips of the latent, qk_nope_head_dim, width]. Values are [heads, strips of the value, latent_size,
// width].
struct KvBProj {
  const void *keys, *values;
  Element element;
  int64_t heads, latent_size, qk_nope_head_dim, value_size;
  bool interleaved;  // Rotary dimension 2i pairs with 2i + 1.
};

// The sequences whose new tokens make up the rows, in order. Entries beyond the last row are not read.
struct Sequences {
  const int32_t *query_lengths, *context_lengths;
  Rows<const int32_t> block_tables;
  int64_t capacity;
};

// The runs of rows that attend only to themselves, in order.
struct Segments {
  const int32_t* lengths;
  int64_t count;
};

// Which keys a query sees in `paged_attention`, and how it scores them, as in backends/base.py.
struct CausalScoring {
  float scale;
  int64_t window;
  std::optional<float> soft_cap;
  const float* sinks;    // For each query head. May be null.
  const int32_t* ahead;  // For each row. May be null.
};

// The same for `segment_attention`. The relative position bias is [query heads, 2 * reach + 1].
struct SegmentScoring {
  float scale;
  int64_t window;
  std::optional<Input> bias;
};

// A row of options for `sample`, as in backends/sampling.py.
struct SamplingMetadata {
  float has_bias, repetition_penalty, frequency_penalty, presence_penalty;
  float inverse_temperature, max_gap, top_k, top_p, seed_low, seed_high;
};

// A row for each running request, as in backends/sampling.py.
struct SamplerState {
  Rows<int32_t> token_counts;
  Input logit_bias;
  int32_t* last_tokens;
};

enum class Activation { kGelu, kGeluTanh, kQuickGelu, kSilu, kSigmoid, kRelu2, kIdentity };

// function(min(gate, limit)) * (clamp(up, -limit, limit) + offset), or with no gate, function(up).
struct ExpertActivation {
  Activation function;
  float limit, offset;
};

constexpr int32_t kNoSlot = -1;

// Where a recurrent layer's states are read and written, as in backends/recurrent.py. Either may be kNoSlot.
struct StateSlots {
  const int32_t *query_lengths, *reads;  // For each sequence. Entries beyond the last row are not read.
  const int32_t* writes;                 // For each row.
  int64_t capacity;
};

// `weight` is [length, channels], with the token's own last. `bias` may be null.
struct Convolution {
  const float *weight, *bias;
  int64_t length;
  Activation activation;
};

// [slots, heads, key_size, value_size]
struct MatrixStates {
  float* data;
  int64_t heads, key_size, value_size;
};

// A head's time step is softplus(dt + dt_bias), and its state decays by exp(rates * that).
struct Decay {
  const float *rates, *dt_bias;
};

int64_t packed_bytes(const IntegerShape& shape);
void pack_integers(Pool& pool, const IntegerShape& shape, PackedCodes codes, const GroupFactors& factors,
                   uint8_t* packed);
void pack_integers(Pool& pool, const IntegerShape& shape, const BlockCodes& codes, const GroupFactors& factors,
                   uint8_t* packed);
// Round-to-nearest (RTN) quantization. It gives the same bits as core/rtn.py, with the codes in transposed rows.
void round_to_integers(Pool& pool, IntegerShape shape, Table weight, uint32_t* words, float* scales, uint8_t* zeros);
// Rounds a head to a plain shape of 4 bits, and packs it.
void copy_head(Pool& pool, const IntegerShape& shape, const Head& head, uint8_t* packed);
// Activations are multiplied in `activation_bits`, or in floats if the shape does not fit such a kernel.
PackedWeight integer_weight(const IntegerShape& shape, const uint8_t* packed, int64_t inputs,
                            std::shared_ptr<const Order> order, const float* bias, int activation_bits);

// `packed` is [panels, inputs, panel_width()], in the weight's type.
int64_t panel_width();
void pack_floats(Pool& pool, Table weight, void* packed);
PackedWeight float_weight(const void* packed, Element element, int64_t inputs, int64_t outputs, const float* bias);

int64_t packed_bytes(Fp8Shape shape);
void pack_fp8(Pool& pool, Fp8Shape shape, const uint8_t* codes, const float* scales, uint8_t* packed);
PackedWeight fp8_weight(Fp8Shape shape, const uint8_t* packed, const float* bias);

int64_t packed_bytes(const Int16Shape& shape);
void pack_int16(Pool& pool, const Int16Shape& shape, Table weight, uint8_t* packed);
void pack_int16(Pool& pool, const Int16Shape& shape, const uint8_t* codes, const float* scales, uint8_t* packed);
PackedWeight int16_weight(const Int16Shape& shape, const uint8_t* packed, const float* bias);

// y = x weightᵀ + bias
void linear(Pool& pool, int64_t rows, Input x, const PackedWeight& weight, Output y);

// y = activation(gate) * up, where those are the halves of `linear`'s outputs. Each is whole panels.
void gated_linear(Pool& pool, int64_t rows, Input x, const PackedWeight& weight, Activation activation, Output y);

// As `embed`, from a quantized weight with an output for each token.
void embed_packed(Pool& pool, int64_t rows, const int32_t* token_ids, const PackedWeight& weight, int64_t before,
                  Output y);

// y += (x downᵀ) up, with the matrices in each row's slot. The slot -1 leaves a row as it is.
void add_low_rank(Pool& pool, int64_t rows, Input x, const int32_t* slots, LoraSlots updates, Output y);

// `bias` and `scales` may be null.
void route(Pool& pool, int64_t rows, Input logits, Routing routing, const float* bias, const float* scales,
           Rows<int32_t> chosen, Output weights);

// Those of a layer's experts that this rank holds. They are all of one shape, and all have a gate or none has.
struct Experts {
  static constexpr int32_t kElsewhere = -1;
  Experts(std::vector<Expert> experts, std::vector<int32_t> places);
  std::vector<Expert> all;
  std::vector<int32_t> places;  // For each of the layer's experts, its index in `all`, or kElsewhere.
};
void experts(Pool& pool, int64_t rows, Input x, Rows<const int32_t> chosen, Input weights, const Experts* layer,
             ExpertActivation activation, Output y);

// For one row, and a weight with no bias: output n is that of chosen[n], which rise.
void linear_chosen(Pool& pool, const float* x, const PackedWeight& weight, const int32_t* chosen, Output y);
// With `chosen`, output n is computed from the weight's row chosen[n].
void table_matmul(Pool& pool, int64_t rows, Input x, Table weight, const int32_t* chosen, const float* bias, Output y);

// The id -1 gives a row of zeros.
void embed(Pool& pool, int64_t rows, const int32_t* token_ids, Table table, int64_t before, int64_t after, Output y);
void add(Pool& pool, int64_t rows, Input a, Input b, Output y);
void scale(Pool& pool, int64_t rows, Input x, float factor, Output y);
// cap * tanh(x / cap), where x is finite.
void soft_cap(Pool& pool, int64_t rows, Input x, float cap, Output y);
// Each row times 1 + beta * ln(1 + position / length), where the quotient is rounded down.
void scale_by_position(Pool& pool, int64_t rows, Input x, Rows<const int32_t> positions, float beta, int64_t length,
                       Output y);
// Normalizes each run of `size` values.
void rms_norm(Pool& pool, int64_t rows, Input x, const float* weight, int64_t size, float epsilon, Output y);
// The same for x + residual, which is also written to `total`.
void add_rms_norm(Pool& pool, int64_t rows, Input x, Input residual, const float* weight, int64_t size, float epsilon,
                  Output total, Output y);
// RMSNorm with a weight as wide as a row, times silu(gate) before or after.
void gated_rms_norm(Pool& pool, int64_t rows, Input x, Input gate, const float* weight, int64_t size, float epsilon,
                    bool gate_first, Output y);
// The halves of an RMSNorm over `size` values that lie on several shards. Other columns than `column` get zeros.
void square_sums(Pool& pool, int64_t rows, Input x, int64_t column, Output y);
void divide_by_rms(Pool& pool, int64_t rows, Input x, Input square_sums, const float* weight, int64_t size,
                   float epsilon, Output y);
void layer_norm(Pool& pool, int64_t rows, Input x, const float* weight, const float* bias, float epsilon, Output y);
void activate(Pool& pool, int64_t rows, Input x, Activation activation, std::optional<Input> times, Output y);

// A row of `cos_sin` is the cosines of a position's angles, then their sines. Angle i is the position's
// coordinate axes[i] times frequencies[i].
void compute_cos_sin(Pool& pool, int64_t rows, Rows<const int32_t> positions, const int32_t* axes,
                     const float* frequencies, float scale, Output cos_sin);
// In both of these, only the first `cos_sin.width` values of a head are rotated.
void apply_rope(Pool& pool, int64_t rows, Input x, Input cos_sin, int64_t head_size, Output y);
void apply_rope_and_cache(Pool& pool, int64_t rows, Input queries, Input keys, Input values, Input cos_sin,
                          const int32_t* slots, Cache cache, Output rotated_queries);

// Attention to the last `window` positions up to a query's own, and to `ahead` more if its chunk has so many.
void paged_attention(Pool& pool, int64_t rows, Input queries, Cache cache, Sequences sequences, CausalScoring scoring,
                     Output y);

void cache_latents(Pool& pool, int64_t rows, Input latents, Input rotary_keys, Input cos_sin, bool interleaved,
                   const int32_t* slots, LatentCache cache);

// Causal MLA. A head of `queries` is a part without RoPE, then a part that is yet to be rotated.
void latent_attention(Pool& pool, int64_t rows, Input queries, Input cos_sin, KvBProj kv_b_proj, LatentCache cache,
                      Sequences sequences, float scale, Output y);

// Caches the indexer's keys, and gives each token the slots of its best positions in their order, then kNoSlot.
void select_tokens(Pool& pool, int64_t rows, Input queries, Input keys, Input weights, Input cos_sin,
                   const int32_t* slots, Indexer indexer, Sequences sequences, Rows<int32_t> chosen);

// MLA in which each token attends only to its chosen slots, up to the first kNoSlot.
void sparse_latent_attention(Pool& pool, int64_t rows, Input queries, Input cos_sin, KvBProj kv_b_proj,
                             LatentCache cache, Rows<const int32_t> chosen, float scale, Output y);

// Bidirectional attention within each segment, with queries and keys first rotated by `cos_sin`. Unless `exact`, it
// rounds as an int16 KV cache does.
void segment_attention(Pool& pool, int64_t rows, Input queries, Input keys, Input values, std::optional<Input> cos_sin,
                       Segments segments, int64_t head_size, SegmentScoring scoring, bool exact, Output y);

// `states` is [slots, length - 1, channels].
void causal_conv1d(Pool& pool, int64_t rows, Input x, Convolution convolution, float* states, StateSlots slots,
                   Output y);
// In both scans, each group of neighbouring heads shares a query and a key. Mamba-2 calls those `c` and `b`.
void gated_delta_rule(Pool& pool, int64_t rows, Input queries, Input keys, Input values, Input dt, Input beta,
                      Decay decay, MatrixStates states, StateSlots slots, Output y);
void ssm_scan(Pool& pool, int64_t rows, Input x, Input b, Input c, Input dt, Decay decay, const float* skip,
              std::array<float, 2> dt_limit, MatrixStates states, StateSlots slots, Output y);

// The k largest values with their indices, best first; of equals, the lower index. NaN is reported as infinity.
std::vector<std::pair<float, int32_t>> top_k(const float* values, int64_t count, int64_t k);
void top_k_of_rows(Pool& pool, int64_t rows, Input x, Output values, Rows<int32_t> indices);

// Sets to minus infinity each logit of row indices[n] whose bit in bitmask[n] is clear. The lowest bit comes first.
void apply_token_bitmask(Pool& pool, int64_t rows, Output logits, const int32_t* indices, Rows<const uint8_t> bitmask);

// Samples a token for each row, and notes it in that row's slot. It overwrites `logits`.
void sample(Pool& pool, int64_t rows, Output logits, const int32_t* slots, Input metadata, SamplerState state,
            int32_t* tokens);

// The same from estimates of the logits that `head` gives for `hidden`, under a soft cap unless that is 0.
void sample_by_shortlist(Pool& pool, int64_t rows, Output estimates, const int32_t* slots, Input metadata,
                         SamplerState state, Input hidden, const Head& head, float cap, int32_t* tokens);

}  // namespace NYBBLE_ISA
