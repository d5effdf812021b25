// Fused MoE: a layer's experts as grouped GEMMs, in five jobs however many experts there are.
//
// Each choice of an expert by a token becomes a row. The rows are sorted by expert, so that an expert's weights are
// read once for all its tokens. A row's bits do not depend on its tile, and a token's rows are summed in routing order.

#include "elementwise/activations.h"
#include "kernels.h"
#include "matmul/panels.h"
#include "runtime/scratch.h"

namespace NYBBLE_ISA {
namespace {

// Orders are compared by address, which Experts has made the same for equal ones.
bool operator==(const TileFormat& a, const TileFormat& b) {
  return a.bits == b.bits && a.block == b.block && a.tile_rows == b.tile_rows && a.length == b.length &&
         a.order == b.order && a.groups == b.groups && a.weight_bits == b.weight_bits && a.zero_point == b.zero_point &&
         a.most_norm == b.most_norm;
}

void share_order(TileFormat& format, const TileFormat& other) {
  if (format.order == nullptr || other.order == nullptr || format.length != other.length) return;
  if (std::equal(format.order, format.order + format.length, other.order)) format.order = other.order;
}

// Some of one expert's rows: few enough for their tiles to stay in the second-level cache.
struct Band {
  const Expert* expert;
  int64_t first_row, rows;
  int64_t gate_offset, up_offset, down_offset;  // Of the tiles. Gate and up share theirs if they can.
};

int64_t band_rows(const PackedWeight& weight) { return band_tiles(weight.format) * weight.format.tile_rows; }

// Gate and up must agree, since a call takes the same panels of both.
int streamed_rows(const Expert& expert) {
  return std::min({expert.up.streamed_rows, expert.down.streamed_rows,
                   expert.gate ? expert.gate->streamed_rows : kMostStreamedRows});
}

class Pass {
 public:
  Pass(const Experts& layer, int64_t tokens, Rows<const int32_t> chosen)
      : tokens_(tokens), choices_(chosen.width), row_of_(tokens * choices_, kNoRow), band_of_(tokens * choices_) {
    std::vector<int32_t> next_row(layer.all.size());
    for_each_held_choice(layer, chosen, [&](int64_t, int32_t held) { ++next_row[held]; });
    for (size_t held = 0; held < next_row.size(); ++held) {
      const int64_t rows = std::exchange(next_row[held], rows_);
      if (rows > 0) add_bands(layer.all[held], rows_, rows);
      rows_ += rows;
    }
    for_each_held_choice(layer, chosen, [&](int64_t choice, int32_t held) { row_of_[choice] = next_row[held]++; });
    tile_scratch_ = reserve_tiles(std::max(input_bytes_, down_bytes_));
  }

  // Each job's input is dead when it ends. So one buffer serves both kinds of tiles, and one both kinds of floats.
  void run(Pool& pool, Input x, Input weights, ExpertActivation activation, Output y) const {
    if (rows_ == 0) {
      for (int64_t token = 0; token < tokens_; ++token) std::fill_n(y[token], y.width, 0.0f);
      return;
    }
    const int64_t width = bands_[0].expert->up.outputs;
    static thread_local Scratch<float> scratch;
    float* const floats = scratch.reserve(rows_ * padded(std::max(width, y.width)));
    const Output wide{floats, width, padded(width)}, results{floats, y.width, padded(y.width)};

    pool.for_each(tokens_, 4, [&](int64_t token) { spread(token, x[token]); });
    with_activation(activation.function, [&](const auto& function) {
      for_each_panel(pool, width, [&](const Band& band, int64_t panel) {
        project_up(band, panel, function, activation.limit, activation.offset, wide);
      });
    });
    pool.for_each(rows_, kSerialValues / width, [&](int64_t row) {
      const Band& band = bands_[band_of_[row]];
      tiles(band, band.expert->down, band.down_offset).prepare_row(row - band.first_row, wide[row]);
    });
    for_each_panel(pool, y.width, [&](const Band& band, int64_t panel) {
      multiply(band, band.expert->down, band.down_offset, panel, results, kStore);
    });
    pool.for_each(tokens_, kSerialValues / (choices_ * y.width),
                  [&](int64_t token) { sum(token, results, weights[token], y[token]); });
  }

 private:
  static constexpr int32_t kNoRow = -1;  // For the choice of an expert that another rank holds.

  // A stride that keeps a tile's rows from competing for the same few cache sets.
  static int64_t padded(int64_t width) { return round_up(width, kPanel) + kPanel; }

  template <typename Visit>
  void for_each_held_choice(const Experts& layer, Rows<const int32_t> chosen, const Visit& visit) const {
    for (int64_t token = 0; token < tokens_; ++token) {
      for (int64_t place = 0; place < choices_; ++place) {
        const int32_t held = layer.places[chosen[token][place]];
        if (held != Experts::kElsewhere) visit(token * choices_ + place, held);
      }
    }
  }

  void add_bands(const Expert& expert, int64_t first_row, int64_t rows) {
    const PackedWeight& first = expert.gate ? *expert.gate : expert.up;
    const Tiling tiling(rows, std::min({band_rows(first), band_rows(expert.up), band_rows(expert.down)}));
    for (int64_t i = 0; i < tiling.tiles; ++i) {
      const auto take = [&](int64_t& used, const PackedWeight& weight) {
        return std::exchange(used, used + round_up(tiling.size(i) * row_bytes(weight.format), kCacheLine));
      };
      const int64_t gate = take(input_bytes_, first);
      const int64_t up = expert.up.format == first.format ? gate : take(input_bytes_, expert.up);
      std::fill_n(&band_of_[first_row + tiling.start(i)], tiling.size(i), bands_.size());
      bands_.push_back(
          {&expert, first_row + tiling.start(i), tiling.size(i), gate, up, take(down_bytes_, expert.down)});
    }
  }

  Tiles tiles(const Band& band, const PackedWeight& weight, int64_t offset) const {
    return {weight.format, band.rows, tile_scratch_ + offset};
  }

  // Puts a token into the tiles of its experts. It is prepared again only when the format changes.
  void spread(int64_t token, const float* x) const {
    static thread_local Scratch<int8_t> scratch;
    const TileFormat* format = nullptr;
    int8_t* prepared = nullptr;
    for (int64_t place = 0; place < choices_; ++place) {
      const int64_t row = row_of_[token * choices_ + place];
      if (row == kNoRow) continue;
      const Band& band = bands_[band_of_[row]];
      const auto put = [&](const PackedWeight& weight, int64_t offset) {
        if (format == nullptr || !(*format == weight.format)) {
          format = &weight.format;
          prepared = scratch.reserve(row_bytes(*format));
          Tiles(*format, 1, prepared).prepare_row(0, x);
        }
        tiles(band, weight, offset).copy_row(row - band.first_row, prepared);
      };
      put(band.expert->up, band.up_offset);
      if (band.gate_offset != band.up_offset) put(*band.expert->gate, band.gate_offset);
    }
  }

  template <typename Work>
  void for_each_panel(Pool& pool, int64_t outputs, const Work& work) const {
    const uint32_t panels = divide_up(outputs, kPanel);
    pool.for_each(bands_.size() * panels, 1, [&](uint32_t item) { work(bands_[item / panels], item % panels); });
  }

  template <typename Write>
  void multiply(const Band& band, const PackedWeight& weight, int64_t offset, int64_t panel, Output y,
                const Write& write) const {
    const Tiles x = tiles(band, weight, offset);
    y = y.from(band.first_row);
    if (band.rows > streamed_rows(*band.expert)) return multiply_panel(weight, panel, x, 0, x.tiling.tiles, y, write);
    if (panel % kStreams != 0) return;  // One call does the work of several.
    multiply_runs(weight, panel / kStreams, x[0], band.rows,
                  [&](int64_t own, auto totals) { write_panel(weight, own, totals, band.rows, y, write); });
  }

  // The products with gate and up, fused with the activation.
  template <typename Function>
  void project_up(const Band& band, int64_t panel, const Function& function, float limit, float offset,
                  Output wide) const {
    if (!band.expert->gate) {
      return multiply(band, band.expert->up, band.up_offset, panel, wide,
                      [=](float* to, Floats up, int64_t count) { store_some(to, function(up), count); });
    }
    multiply(band, *band.expert->gate, band.gate_offset, panel, wide, kStore);
    multiply(band, band.expert->up, band.up_offset, panel, wide, [=](float* to, Floats up, int64_t count) {
      // The limits come first, so that NaN passes them.
      const Floats gate = min(splat(limit), load_some(to, count));
      store_some(to, function(gate) * (min(splat(limit), max(splat(-limit), up)) + splat(offset)), count);
    });
  }

  void sum(int64_t token, Output results, const float* weights, float* y) const {
    const int32_t* rows = &row_of_[token * choices_];
    for (int64_t i = 0; i < results.width; i += kLanes) {
      Floats total = {};
      for (int64_t place = 0; place < choices_; ++place) {
        if (rows[place] != kNoRow) total = multiply_add(load(results[rows[place]] + i), splat(weights[place]), total);
      }
      store_some(y + i, total, results.width - i);
    }
  }

  const int64_t tokens_, choices_;
  std::vector<int32_t> row_of_, band_of_;  // Each choice's row, and each row's band.
  std::vector<Band> bands_;
  int64_t rows_ = 0, input_bytes_ = 0, down_bytes_ = 0;
  int8_t* tile_scratch_;
};

}  // namespace

// Padding gives every weight an order of its own, with the same contents.
Experts::Experts(std::vector<Expert> experts, std::vector<int32_t> places)
    : all(std::move(experts)), places(std::move(places)) {
  for (Expert& expert : all) {
    share_order(expert.up.format, all[0].up.format);
    if (expert.gate) share_order(expert.gate->format, expert.up.format);
  }
}

void experts(Pool& pool, int64_t rows, Input x, Rows<const int32_t> chosen, Input weights, const Experts* layer,
             ExpertActivation activation, Output y) {
  const Tiling passes(rows, kPassRows);
  for (int64_t pass = 0; pass < passes.tiles; ++pass) {
    const int64_t first = passes.start(pass);
    Pass(*layer, passes.size(pass), chosen.from(first))
        .run(pool, x.from(first), weights.from(first), activation, y.from(first));
  }
}

}  // namespace NYBBLE_ISA
